// Guards allocations on devices whose allocator cannot be wrapped, and notes who allocates.
#pragma once

#include <cstdint>
#include <string_view>

namespace opvet {

// See Request. Both are empty while there is no DispatchHook.
struct OperatorsInFlight {
  std::string_view builtin;
  std::string_view custom;

  static OperatorsInFlight& OnThisThread();
};

// As aten::empty or aten::empty_strided returns, swaps the memory of its storage for the middle of
// a larger allocation. The storage's size and the tensor's offset stay as they were.
class DispatchHook {
 public:
  DispatchHook();
  ~DispatchHook();
  DispatchHook(const DispatchHook&) = delete;
  DispatchHook& operator=(const DispatchHook&) = delete;

  // Whether this thread is at work for the hook, whose own allocations are not guarded.
  static bool IsAllocating();

 private:
  uint64_t callback_;
};

}  // namespace opvet
