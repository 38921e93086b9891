#include "csrc/guard/guard.h"

#include <utility>

#include "csrc/guard/cpu_allocator.h"
#include "csrc/guard/dispatch_hook.h"
#include "csrc/guard/host_memory.h"
#include "csrc/guard/tracker.h"

namespace opvet {

Guard::Guard(GuardOptions options) : hold_(std::make_unique<HostMemoryHold>()) {
  InstallCpuAllocator();
  if (options.devices || options.cpu_as_device || options.choose) {
    hook_ = std::make_unique<DispatchHook>();
  }
  tracker_ = AllocationTracker::Open(std::move(options));
}

Guard::~Guard() { Close(); }

std::vector<Breach> Guard::Inspect() { return tracker_->Inspect(); }

size_t Guard::LiveBytes() const { return tracker_->live_bytes(); }

AllocationTotals Guard::Allocated() const { return tracker_->Allocated(); }

void Guard::Close() {
  tracker_->Close();
  hook_.reset();
  hold_.reset();
}

}  // namespace opvet
