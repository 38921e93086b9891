// Which allocations a guard has made, and what their fences should hold.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

#include "csrc/guard/guard.h"
#include "csrc/guard/memory.h"

namespace opvet {

struct Block;

class AllocationTracker : public std::enable_shared_from_this<AllocationTracker> {
 public:
  static std::shared_ptr<AllocationTracker> Open(GuardOptions options);

  // The one that was opened last, or null.
  static std::shared_ptr<AllocationTracker> Current();

  // Takes back an address that Admit gave out. False for any other.
  static bool Release(void* address);

  explicit AllocationTracker(GuardOptions options);

  // Gives so many bytes, painted with the word.
  using Allocate = c10::function_ref<std::unique_ptr<Memory>(size_t bytes, Word word)>;

  // Returns the address of `size` bytes between two fences.
  void* Admit(Allocate allocate, size_t size);

  std::vector<Breach> Inspect();
  AllocationTotals Allocated() const;
  void Close();

  const GuardOptions& options() const { return options_; }
  size_t live_bytes() const { return live_bytes_; }

 private:
  void TrimQuarantine();

  const GuardOptions options_;
  std::atomic<int64_t> next_serial_ = 0;
  std::atomic<size_t> live_bytes_ = 0;

  // The rest is under the lock of the table of all blocks.
  bool open_ = true;
  AllocationTotals allocated_;
  std::deque<std::shared_ptr<Block>> quarantine_;  // Freed, and held back from reuse.
  size_t quarantined_bytes_ = 0;
  std::vector<Breach> retired_;  // Of the blocks that have left the quarantine.
};

}  // namespace opvet
