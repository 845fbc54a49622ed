// The system calls that place threads and memory. They are made directly, so that no libnuma is needed.
#include "runtime/placement.h"

#ifdef __linux__
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <vector>
#else
#include <pthread/qos.h>
#endif

namespace prefold {

#ifdef __linux__
namespace {

using Word = unsigned long;
constexpr size_t kWordBits = 8 * sizeof(Word);

std::vector<Word> mask_of(std::span<const int> members) {
  std::vector<Word> mask(*std::max_element(members.begin(), members.end()) / kWordBits + 1);
  for (const int member : members) mask[member / kWordBits] |= Word{1} << member % kWordBits;
  return mask;
}

}  // namespace

void place_thread(std::span<const int> processors) {
  if (processors.empty()) return;
  const std::vector<Word> mask = mask_of(processors);
  syscall(SYS_sched_setaffinity, 0L, mask.size() * sizeof(Word), mask.data());
}

void interleave(const Region& region, std::span<const int> nodes) {
  if (nodes.empty()) return;
  int policy = MPOL_DEFAULT;
  syscall(SYS_get_mempolicy, &policy, nullptr, 0L, nullptr, 0L);
  if (policy != MPOL_DEFAULT) return;
  const std::vector<Word> mask = mask_of(nodes);
  const size_t bits = mask.size() * kWordBits + 1;  // Linux reads one bit fewer than it is told
  syscall(SYS_mbind, region.data(), region.size(), long{MPOL_INTERLEAVE}, mask.data(), bits, 0L);
}
#else
void place_thread(std::span<const int>) { pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0); }

void interleave(const Region&, std::span<const int>) {}
#endif

}  // namespace prefold
