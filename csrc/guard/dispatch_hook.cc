#include "csrc/guard/dispatch_hook.h"

#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>

#include <exception>
#include <memory>
#include <utility>

#include "csrc/contract/contract.h"
#include "csrc/guard/captures.h"
#include "csrc/guard/tracker.h"

namespace opvet {
namespace {

bool IsPlain(const at::Tensor& tensor) {
  const c10::DispatchKeySet wrappers({c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
                                      c10::DispatchKey::FuncTorchGradWrapper,
                                      c10::DispatchKey::FuncTorchBatched});
  return tensor.defined() && !tensor.key_set().has_any(wrappers) && tensor.has_storage();
}

void Fence(const at::Tensor& tensor) {
  const std::shared_ptr<AllocationTracker> tracker = AllocationTracker::Current();
  if (!tracker) return;
  // Elsewhere, as on MPS, a data pointer is a handle, and there is no address in the middle of one.
  const bool wanted = tensor.is_cpu()
                          ? tracker->options().cpu_as_device
                          : tracker->options().devices && (tensor.is_cuda() || tensor.is_xpu());
  if (!wanted) return;

  constexpr c10::DeleterFnPtr kFree = [](void* address) { AllocationTracker::Release(address); };
  const c10::Storage& storage = tensor.storage();
  const size_t size = storage.nbytes();
  // A mode or a transform calls again, so one tensor can come by twice.
  if (size == 0 || storage.data_ptr().get_deleter() == kFree) return;
  // A graph's tensors have to lie in its own pool, and no wait may come in the middle of it.
  if (AnyCaptureUnderWay()) return;
  const GuardAtWork scope;
  try {
    void* const address = tracker->Admit(
        [&](size_t bytes, Word word) { return AllocateOnDevice(tensor.device(), bytes, word); },
        size);
    storage.set_data_ptr_noswap({address, address, kFree, tensor.device()});
  } catch (const c10::AcceleratorError&) {
    // An earlier kernel has failed. The error is sticky, so the operator's next call raises it.
  }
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
  const std::vector<c10::IValue>& outputs = record.outputs();
  if (outputs.empty() || !outputs.back().isTensor()) return;
  const at::Tensor& result = outputs.back().toTensor();
  if (IsPlain(result) && result.is_cuda()) NoteCapture(result.device());
  // The other factories, such as empty_like and zeros, call one of these.
  const std::string_view name = record.name();
  if (name != "aten::empty" && name != "aten::empty_strided") return;
  // Their `out` overloads return memory that is already in use.
  if (record.operator_name()->overload_name.ends_with("out")) return;
  if (IsPlain(result)) Fence(result);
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

}  // namespace opvet
