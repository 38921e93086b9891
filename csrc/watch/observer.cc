#include "csrc/watch/observer.h"

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <exception>
#include <mutex>
#include <optional>
#include <vector>

#ifndef NDEBUG
#error "RecordFunction's layout depends on NDEBUG, and libtorch is built with it: pass -DNDEBUG."
#endif

namespace opvet {
namespace {

struct Subscriber {
  std::shared_ptr<CallSink> sink;
  ObserverOptions options;
};
using Subscribers = std::vector<Subscriber>;

// The list is replaced, never edited, so that a call in flight keeps the one it started with.
struct Registry {
  std::mutex mutex;
  std::shared_ptr<const Subscribers> subscribers = std::make_shared<Subscribers>();
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;

  static Registry& Get() {
    static Registry registry;
    return registry;
  }

  std::shared_ptr<const Subscribers> Current() {
    const std::lock_guard lock(mutex);
    return subscribers;
  }
};

bool AnyWants(const Subscribers& subscribers, bool ObserverOptions::* option) {
  return std::ranges::any_of(subscribers, [&](const Subscriber& s) { return s.options.*option; });
}

// How many checked calls are in flight on this thread.
thread_local int depth = 0;

// A boxed call exposes the caller's whole stack, of which the top belongs to the operator.
c10::ArrayRef<const c10::IValue> Top(c10::ArrayRef<const c10::IValue> stack, size_t count) {
  TORCH_CHECK(stack.size() >= count, "the dispatcher showed ", stack.size(), " of ", count,
              " values");
  return stack.slice(stack.size() - count);
}

class CallInFlight final : public at::ObserverContext {
 public:
  CallInFlight(std::shared_ptr<const OperatorInfo> op,
               std::shared_ptr<const Subscribers> subscribers)
      : op_(std::move(op)), subscribers_(std::move(subscribers)) {
    ++depth;
  }
  ~CallInFlight() override { --depth; }

  void Start(const at::RecordFunction& record) {
    Guarded([&] {
      const bool measure = AnyWants(*subscribers_, &ObserverOptions::measure_declared_writes);
      check_.emplace(OperandsOf(Top(record.inputs(), op_->contract.arguments.size())),
                     measure ? nullptr : &op_->contract);
    });
  }

  void End(const at::RecordFunction& record) {
    // An operator that throws has made no promise.
    if (!check_ || std::uncaught_exceptions() > exceptions_at_start_) return;
    Guarded([&] {
      const std::vector<c10::IValue>& outputs = record.outputs();
      const c10::ArrayRef<const c10::IValue> stack(outputs.data(), outputs.size());
      const auto results = Top(stack, op_->contract.results.size());
      const CallRecord call{op_, check_->Finish(op_->contract, OperandsOf(results))};
      Deliver([&](CallSink& sink) { sink.OnCall(call); });
    });
  }

 private:
  template <typename Body>
  void Guarded(Body body) {
    try {
      body();
    } catch (const c10::Error& error) {
      Deliver([&](CallSink& sink) { sink.OnFailure(*op_, error.what_without_backtrace()); });
    } catch (const std::exception& error) {
      Deliver([&](CallSink& sink) { sink.OnFailure(*op_, error.what()); });
    }
  }

  template <typename Message>
  void Deliver(Message message) {
    for (const Subscriber& subscriber : *subscribers_) {
      if (!op_->builtin || subscriber.options.builtin_operators) message(*subscriber.sink);
    }
  }

  const std::shared_ptr<const OperatorInfo> op_;
  const std::shared_ptr<const Subscribers> subscribers_;
  const int exceptions_at_start_ = std::uncaught_exceptions();
  std::optional<CallCheck> check_;
};

std::unique_ptr<at::ObserverContext> OnStart(const at::RecordFunction& record) {
  const std::shared_ptr<const OperatorInfo>& op = OperatorInfoOf(record);
  if (!op || (op->builtin && (op->composite || depth > 0))) return nullptr;
  // Each torch.func transform unwraps the tensors and calls again. Only the last call has memory.
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) {
    return nullptr;
  }
  auto subscribers = Registry::Get().Current();
  if (op->builtin && !AnyWants(*subscribers, &ObserverOptions::builtin_operators)) return nullptr;
  auto call = std::make_unique<CallInFlight>(op, std::move(subscribers));
  call->Start(record);
  return call;
}

void OnEnd(const at::RecordFunction& record, at::ObserverContext* context) {
  if (context != nullptr) static_cast<CallInFlight*>(context)->End(record);
}

}  // namespace

Observer::Observer(std::shared_ptr<CallSink> sink, ObserverOptions options)
    : sink_(std::move(sink)) {
  Registry& registry = Registry::Get();
  const std::lock_guard lock(registry.mutex);
  auto subscribers = std::make_shared<Subscribers>(*registry.subscribers);
  subscribers->push_back({sink_, options});
  if (registry.subscribers->empty()) {
    registry.callback = at::addGlobalCallback(at::RecordFunctionCallback(OnStart, OnEnd)
                                                  .needsInputs(true)
                                                  .needsOutputs(true)
                                                  .scopes({at::RecordScope::FUNCTION}));
  }
  registry.subscribers = std::move(subscribers);
}

Observer::~Observer() {
  Registry& registry = Registry::Get();
  const std::lock_guard lock(registry.mutex);
  auto subscribers = std::make_shared<Subscribers>(*registry.subscribers);
  subscribers->erase(std::ranges::find(*subscribers, sink_, &Subscriber::sink));
  if (subscribers->empty()) at::removeCallback(registry.callback);
  registry.subscribers = std::move(subscribers);
}

bool Observer::SeesThisThread() { return at::isRecordFunctionEnabled(); }

}  // namespace opvet
