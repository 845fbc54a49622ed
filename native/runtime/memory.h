// Memory for weights, KV caches and activations.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace prefold {

// Zeroed, page-aligned memory that costs nothing until it is touched. Asks for huge pages where they exist.
class Region {
 public:
  Region() = default;
  explicit Region(size_t bytes);

  std::byte* data() const { return data_.get(); }
  size_t size() const { return size_; }

 private:
  std::shared_ptr<std::byte> data_;
  size_t size_ = 0;
};

// Makes memory resident, and changes none of it.
void touch_pages(void* start, size_t bytes);

// Lays matrices end to end, so that ones smaller than a huge page still sit on huge pages.
class Arena {
 public:
  explicit Arena(std::vector<int> nodes) : nodes_(std::move(nodes)) {}

  std::shared_ptr<std::byte> take(size_t bytes);

 private:
  std::vector<int> nodes_;  // the NUMA nodes that share it
  std::shared_ptr<Region> current_;
  size_t used_ = 0;
};

// Activations come in the same few sizes every layer; fresh memory for each would be page-faulted in again.
class Recycler {
 public:
  Region take(size_t bytes);
  void give_back(Region region) { idle_.push_back(std::move(region)); }

 private:
  std::vector<Region> idle_;
};

}  // namespace prefold
