#include "csrc/watch/checked_call.h"

#include <ATen/MapAllocator.h>
#include <ATen/core/ivalue.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <deque>
#include <list>

#include "csrc/watch/fork_safe_mutex.h"

namespace opvet {
namespace {

// Declared writes are counted by a hash of the storage. A collision costs one tensor's verdict in
// one call, and only while two threads run operators at once.
constexpr int kBucketBits = 10;
template <typename Count>
struct WriteCounts {
  std::array<Count, 1 << kBucketBits> begun, ended;
};
constinit WriteCounts<std::atomic<uint32_t>> all_writes{};
constinit thread_local WriteCounts<uint32_t> own_writes{};

uint16_t BucketOf(const at::Tensor& tensor) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  const void* storage = impl->unsafe_storage().unsafeGetStorageImpl();
  constexpr uint64_t kFibonacci = 0x9E3779B97F4A7C15;  // 2^64 over the golden ratio.
  return reinterpret_cast<uintptr_t>(storage ? storage : impl) * kFibonacci >> (64 - kBucketBits);
}

// Hogwild training: other processes update the parameters in place.
bool IsSharedParameter(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  if (!storage || !tensor.is_cpu()) return false;
  const c10::DataPtr& data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  // libshm's allocator, for the "file_system" strategy, is not in libtorch and is not recognised.
  return at::MapAllocator::fromDataPtr(data) != nullptr && tensor.requires_grad();
}

struct Transfer {
  c10::weak_intrusive_ptr<torch::CustomClassHolder> work;
  std::vector<Footprint> buffers;
  pid_t process = getpid();
};
using Transfers = std::list<Transfer>;

constinit std::atomic<bool> any_transfers{false};

// Never destroyed: at exit, a Work's backend may be gone.
Transfers& TransfersInFlight() {
  static Transfers& transfers = *new Transfers;
  return transfers;
}

// Calls `use` with the transfers that are still in flight, under the lock.
template <typename Use>
void WithTransfers(Use use) {
  Transfers over;  // The last weak reference destroys a Work, and with it tensors.
  const std::lock_guard lock(ForkSafeMutex());
  Transfers& transfers = TransfersInFlight();
  if (!transfers.empty() && transfers.front().process != getpid()) {
    new (&transfers) Transfers;  // A forked child must not destroy its parent's.
  }
  for (auto next = transfers.begin(); next != transfers.end();) {
    const auto transfer = next++;
    if (transfer->work.expired()) over.splice(over.end(), transfers, transfer);
  }
  use(transfers, over);
  any_transfers = !transfers.empty();
}

// This thread's latest violations. One that has dropped out is blamed on the outer call too.
struct Blamed {
  uint64_t number;
  bool alias;
  Footprint footprint;
};
constexpr size_t kMostBlamed = 64;
constinit thread_local uint64_t blames = 0;
thread_local std::deque<Blamed> blamed;

}  // namespace

void WriteNotice::Post(const Operands& arguments, const Contract& contract) {
  for (const Operand& argument : arguments) {
    if (!contract.arguments[argument.place.position].writable) continue;
    const uint16_t bucket = buckets_.emplace_back(BucketOf(argument.tensor));
    ++own_writes.begun[bucket];
    ++all_writes.begun[bucket];
  }
}

WriteNotice::~WriteNotice() {
  for (const uint16_t bucket : buckets_) {
    ++own_writes.ended[bucket];
    ++all_writes.ended[bucket];
  }
}

void NoteTransfer(const Operands& buffers, c10::ArrayRef<const c10::IValue> results) {
  if (results.empty() || !results.back().isCustomClass()) return;
  const auto work = results.back().toObjectRef().getSlot(0).toCapsule();
  if (!work) return;  // It was queued on the current stream.
  Transfer transfer{c10::weak_intrusive_ptr(work), {}};
  for (const Operand& buffer : buffers) transfer.buffers.emplace_back(buffer.tensor);
  WithTransfers(
      [&](Transfers& transfers, Transfers&) { transfers.push_back(std::move(transfer)); });
}

void ForgetTransfers() {
  if (!any_transfers) return;
  WithTransfers([](Transfers& transfers, Transfers& over) { over.splice(over.end(), transfers); });
}

CheckedCall::CheckedCall(Operands&& arguments, const Contract* contract, bool live)
    : live_(live),
      blames_at_start_(blames),
      others_(OthersOf(arguments)),
      check_(std::move(arguments), live ? contract : nullptr) {}

c10::SmallVector<CheckedCall::Others, 4> CheckedCall::OthersOf(const Operands& arguments) {
  c10::SmallVector<Others, 4> others;
  for (const Operand& argument : arguments) {
    const uint16_t bucket = BucketOf(argument.tensor);
    others.push_back({all_writes.ended[bucket] - own_writes.ended[bucket], bucket, false});
  }
  if (!any_transfers) return others;
  std::vector<Footprint> footprints;
  for (const Operand& argument : arguments) footprints.emplace_back(argument.tensor);
  WithTransfers([&](const Transfers& transfers, Transfers&) {
    for (const Transfer& transfer : transfers) {
      for (const Footprint& buffer : transfer.buffers) {
        for (size_t i = 0; i < others.size(); ++i) {
          others[i].in_transfer |= buffer.MayShareElements(footprints[i]);
        }
      }
    }
  });
  return others;
}

Effects CheckedCall::Finish(const Contract& contract, const Operands& results,
                            bool takes_blame) const {
  Effects effects =
      check_.Finish(contract, results, live_ ? Verdicts::kLeaveOnDevice : Verdicts::kWait);
  if (effects.pending.empty() && !effects.Violates()) return effects;
  if (live_) Excuse(effects);
  Blame(effects, takes_blame);
  return effects;
}

bool CheckedCall::OthersMayHaveWritten(Place place) const {
  // The tensors of a nested container can have one place.
  for (size_t i = 0; i < others_.size(); ++i) {
    if (arguments()[i].place != place) continue;
    const Others& others = others_[i];
    // Any write that had not ended at the start, or has begun since, makes a difference.
    const uint32_t begun = all_writes.begun[others.bucket] - own_writes.begun[others.bucket];
    if (others.in_transfer || begun != others.writes_ended ||
        IsSharedParameter(arguments()[i].tensor)) {
      return true;
    }
  }
  return false;
}

void CheckedCall::Excuse(Effects& effects) const {
  const auto excused = [&](Place argument) {
    if (!OthersMayHaveWritten(argument)) return false;
    effects.unchecked.push_back(argument);
    return true;
  };
  std::erase_if(effects.writes,
                [&](const Write& w) { return w.violates() && excused(w.argument); });
  std::erase_if(effects.pending, [&](const Comparison& c) { return excused(c.argument); });
}

void CheckedCall::Blame(Effects& effects, bool takes_blame) const {
  const uint64_t blames_at_end = blames;
  const auto judge = [&](auto& effect, bool alias) {
    if (!effect.violates()) return;
    const Footprint& footprint = effect.footprint;
    effect.inherited = std::ranges::any_of(blamed, [&](const Blamed& inner) {
      return blames_at_start_ <= inner.number && inner.number < blames_at_end &&
             inner.alias == alias &&
             (alias ? footprint.SharesStorage(inner.footprint)
                    : footprint.MayShareElements(inner.footprint) ||
                          footprint.SameView(inner.footprint));
    });
    if (!takes_blame) return;
    if (blamed.size() == kMostBlamed) blamed.pop_front();
    blamed.push_back({blames++, alias, footprint});
  };
  for (Write& write : effects.writes) judge(write, false);
  for (Alias& alias : effects.aliases) judge(alias, true);
}

}  // namespace opvet
