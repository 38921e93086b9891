#include "csrc/guard/guard.h"

#include <utility>

#include "csrc/guard/cpu_allocator.h"
#include "csrc/guard/dispatch_hook.h"
#include "csrc/guard/host_memory.h"
#include "csrc/guard/ledger.h"

namespace opvet {

Guard::Guard(GuardOptions options) : hold_(std::make_unique<HostMemoryHold>()) {
  InstallCpuAllocator();
  if (options.devices || options.cpu_as_device || options.choose) {
    hook_ = std::make_unique<DispatchHook>();
  }
  ledger_ = Ledger::Open(std::move(options));
}

Guard::~Guard() { Close(); }

std::vector<Breach> Guard::Inspect() { return ledger_->Inspect(); }

size_t Guard::LiveBytes() const { return ledger_->live_bytes(); }

AllocationTotals Guard::Allocated() const { return ledger_->Allocated(); }

void Guard::Close() {
  ledger_->Close();
  hook_.reset();
  hold_.reset();
}

}  // namespace opvet
