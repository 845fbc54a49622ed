// Keeps threads on their processors and memory on its nodes. pipeline/core/topology.py chooses them.
//
// All of it is advice. A system that refuses it, as some containers do, gives the same results.
#pragma once

#include <span>

#include "runtime/memory.h"

namespace prefold {

// For the calling thread. macOS pins no thread, so there it asks for the performance cores.
void place_thread(std::span<const int> processors);

// Deals the region's untouched pages out to the nodes, unless the process has a policy, as from numactl.
void interleave(const Region& region, std::span<const int> nodes);

}  // namespace prefold
