#include "csrc/guard/dispatch_hook.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <array>
#include <bit>
#include <exception>
#include <memory>
#include <utility>

#include "csrc/contract/contract.h"
#include "csrc/guard/ledger.h"

namespace opvet {
namespace {

thread_local bool allocating = false;

// The operators that run in this scope are seen by no observer, mode or transform.
class Unobserved {
 public:
  Unobserved() = default;
  ~Unobserved() { allocating = was_allocating_; }

 private:
  const bool was_allocating_ = std::exchange(allocating, true);
  const at::DisableRecordFunctionGuard no_observers_;
  const c10::impl::ForceDispatchKeyGuard no_modes_{c10::default_included_set,
                                                   c10::default_excluded_set};
};

class DeviceMemory final : public Memory {
 public:
  DeviceMemory(c10::Device device, size_t size) {
    const Unobserved scope;
    bytes_ = at::empty({static_cast<int64_t>(size)}, at::TensorOptions(device).dtype(at::kByte));
  }

  uint8_t* data() const override { return bytes_.mutable_data_ptr<uint8_t>(); }
  bool on_host() const override { return false; }

  void Paint(ByteRange range, Word word) override {
    const Unobserved scope;
    const auto halves = std::bit_cast<std::array<uint8_t, 2>>(word);
    for (const int64_t first : {range.begin, range.begin + 1}) {
      bytes_.slice(0, first, range.end, /*step=*/2).fill_(halves[first % 2]);
    }
    Synchronize();
  }

  std::optional<ByteRange> FindDamage(ByteRange range, Word word) const override {
    const Unobserved scope;
    Synchronize();
    // Copied from an even offset, so that the word lies at even addresses on the host too.
    const int64_t odd = range.begin % 2;
    const at::Tensor copy = bytes_.slice(0, range.begin - odd, range.end).cpu();
    const std::span bytes(copy.const_data_ptr<uint8_t>(), copy.numel());
    const auto damage = opvet::FindDamage(bytes.subspan(odd), word);
    if (!damage) return std::nullopt;
    return ByteRange{range.begin + damage->begin, range.begin + damage->end};
  }

 private:
  // The kernel under test may run on any stream.
  void Synchronize() const {
    const c10::Device device = bytes_.device();
    if (!device.is_cpu())
      c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
  }

  at::Tensor bytes_;
};

void Fence(const at::Tensor& tensor) {
  const std::shared_ptr<Ledger> ledger = Ledger::Current();
  if (!ledger || !tensor.defined() || !tensor.has_storage()) return;
  // Elsewhere, as on MPS, a data pointer is a handle, and there is no address in the middle of one.
  const bool wanted = tensor.is_cpu()
                          ? ledger->options().cpu_as_device
                          : ledger->options().devices && (tensor.is_cuda() || tensor.is_xpu());
  const c10::DispatchKeySet wrappers({c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
                                      c10::DispatchKey::FuncTorchGradWrapper,
                                      c10::DispatchKey::FuncTorchBatched});
  if (!wanted || tensor.key_set().has_any(wrappers)) return;

  constexpr c10::DeleterFnPtr kFree = [](void* address) { Ledger::Release(address); };
  const c10::Storage& storage = tensor.storage();
  const size_t size = storage.nbytes();
  // A mode or a transform calls again, so one tensor can come by twice.
  if (size == 0 || storage.data_ptr().get_deleter() == kFree) return;
  const Unobserved scope;
  auto memory = std::make_unique<DeviceMemory>(tensor.device(), size + 2 * Ledger::FenceFor(size));
  void* const address = ledger->Admit(std::move(memory), size);
  storage.set_data_ptr_noswap({address, address, kFree, tensor.device()});
}

struct Call final : at::ObserverContext {
  ~Call() override { OperatorsInFlight::OnThisThread() = outer; }

  const OperatorsInFlight outer = OperatorsInFlight::OnThisThread();
  const int exceptions_at_start = std::uncaught_exceptions();
};

std::unique_ptr<at::ObserverContext> OnStart(const at::RecordFunction& record) {
  // The Python class of an autograd.Function is recorded too, and is no operator.
  const std::string_view name = record.name();
  if (name.find("::") == std::string_view::npos || !record.operator_name()) return nullptr;
  auto call = std::make_unique<Call>();
  OperatorsInFlight& operators = OperatorsInFlight::OnThisThread();
  if (!IsBuiltinOperator(name)) {
    operators = {.builtin = {}, .custom = name};
  } else if (operators.builtin.empty()) {
    operators.builtin = name;
  }
  return call;
}

void OnEnd(const at::RecordFunction& record, at::ObserverContext* context) {
  const auto* const call = static_cast<const Call*>(context);
  if (call == nullptr || std::uncaught_exceptions() > call->exceptions_at_start) return;
  // The other factories, such as empty_like and zeros, call one of these.
  const std::string_view name = record.name();
  if (name != "aten::empty" && name != "aten::empty_strided") return;
  // Their `out` overloads return memory that is already in use.
  if (record.operator_name()->overload_name.ends_with("out")) return;
  const std::vector<c10::IValue>& outputs = record.outputs();
  if (!outputs.empty() && outputs.back().isTensor()) Fence(outputs.back().toTensor());
}

}  // namespace

OperatorsInFlight& OperatorsInFlight::OnThisThread() {
  thread_local OperatorsInFlight operators;
  return operators;
}

DispatchHook::DispatchHook()
    : callback_(at::addGlobalCallback(at::RecordFunctionCallback(OnStart, OnEnd)
                                          .needsOutputs(true)
                                          .scopes({at::RecordScope::FUNCTION}))) {}

DispatchHook::~DispatchHook() { at::removeCallback(callback_); }

bool DispatchHook::IsAllocating() { return allocating; }

}  // namespace opvet
