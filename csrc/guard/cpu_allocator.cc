#include "csrc/guard/cpu_allocator.h"

#include <c10/core/CPUAllocator.h>

#include <limits>
#include <memory>

#include "csrc/guard/device_memory.h"
#include "csrc/guard/host_memory.h"
#include "csrc/guard/tracker.h"

namespace opvet {
namespace {

class GuardedAllocator final : public c10::Allocator {
 public:
  // Never destroyed: PyTorch keeps a pointer to it.
  static GuardedAllocator& Get() {
    static GuardedAllocator& allocator = *new GuardedAllocator;
    return allocator;
  }

  c10::DataPtr allocate(size_t size) override {
    // The wrapped allocator words the refusal of a size that would overflow with its fences.
    constexpr size_t kAbsurd = std::numeric_limits<size_t>::max() / 4;
    const std::shared_ptr<AllocationTracker> tracker = AllocationTracker::Current();
    if (!tracker || size == 0 || size > kAbsurd || tracker->options().cpu_as_device ||
        GuardAtWork::OnThisThread()) {
      return wrapped_.allocate(size);
    }
    void* const address = tracker->Admit(
        [&](size_t bytes, Word word) { return AllocateOnHost(wrapped_, bytes, word); }, size);
    // raw_allocate, which oneDNN uses, needs the context to be the address.
    return {address, address, &Free, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &Free; }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

 private:
  GuardedAllocator() {
    // The highest priority, since a lower one than the present allocator's would be ignored.
    c10::SetCPUAllocator(this, std::numeric_limits<uint8_t>::max());
  }

  static void Free(void* address) {
    if (!AllocationTracker::Release(address)) Get().wrapped_.raw_deallocate(address);
  }

  c10::Allocator& wrapped_ = *c10::GetCPUAllocator();
};

}  // namespace

void InstallCpuAllocator() { GuardedAllocator::Get(); }

}  // namespace opvet
