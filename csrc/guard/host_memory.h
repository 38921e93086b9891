// The memory behind a guarded allocation on the CPU.
//
// A check repeats its passes, so freed blocks are kept for the next one. Fresh pages from the
// system would cost more than most operators do. What is kept never raises the peak of memory.
#pragma once

#include <c10/core/Allocator.h>

#include <cstddef>
#include <memory>

#include "csrc/guard/memory.h"

namespace opvet {

// Freed blocks are kept while any of these lives.
class HostMemoryHold {
 public:
  HostMemoryHold();
  ~HostMemoryHold();
  HostMemoryHold(const HostMemoryHold&) = delete;
  HostMemoryHold& operator=(const HostMemoryHold&) = delete;
};

// Painted throughout. Small blocks come from `allocator`.
std::unique_ptr<Memory> AllocateOnHost(c10::Allocator& allocator, size_t size, Word word);

}  // namespace opvet
