// While a Guard is open, each allocation of PyTorch's is poisoned and lies between two fences.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "csrc/guard/paint.h"

namespace opvet {

// The parts of an allocation that can hold poison, as bits. A part without it holds zeros.
enum Part : unsigned {
  kFresh = 1,   // The memory itself, until it is written.
  kFences = 2,  // What lies before and after it.
  kFreed = 4,   // The memory, once it is freed.
  kAllParts = kFresh | kFences | kFreed,
};

struct Request {
  int64_t serial = 0;  // Counts the allocations of one guard.
  size_t size = 0;
  // The outermost of PyTorch's own operators in flight, within the innermost custom operator.
  std::string_view builtin_operator;
  std::string_view custom_operator;
};

struct GuardOptions {
  Word poison = 0;
  // Gives each allocation another low byte, or a copy from one fence to another would not show.
  bool vary_poison = false;
  // Off, the fences only absorb stray writes, and freed memory is returned at once.
  bool inspect = true;
  // Also guards what aten::empty and aten::empty_strided return on CUDA and XPU, whose allocators
  // cannot be wrapped.
  bool devices = false;
  // Treats the CPU as such a device, so that this path can be tested without one.
  bool cpu_as_device = false;
  // Picks the parts to poison, on the allocating thread. All of them by default.
  std::function<unsigned(const Request&)> choose;
};

// A write that missed its allocation.
struct Breach {
  static constexpr int64_t kOlder = -1;

  int64_t serial = kOlder;  // kOlder if an earlier guard made the allocation.
  uintptr_t address = 0;
  size_t size = 0;
  ByteRange bytes;  // From the allocation's start. They lie within it only if it had been freed.
};

// Of all that a guard has allocated, in bytes.
struct AllocationTotals {
  size_t largest = 0, total = 0;
  int64_t number = 0;
};

class AllocationTracker;
class DispatchHook;
class HostMemoryHold;

// Guards nest, and the one opened last serves all threads.
class Guard {
 public:
  explicit Guard(GuardOptions options);
  ~Guard();
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;

  // The breaches so far, oldest allocation first.
  std::vector<Breach> Inspect();

  // How much of what was allocated under this guard is still in use. It also works once closed.
  size_t LiveBytes() const;

  AllocationTotals Allocated() const;

  // Allocations that are still in use stay valid.
  void Close();

 private:
  std::unique_ptr<HostMemoryHold> hold_;
  std::shared_ptr<AllocationTracker> tracker_;
  std::unique_ptr<DispatchHook> hook_;
};

}  // namespace opvet
