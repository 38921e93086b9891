#include "csrc/watch/observer.h"

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <optional>
#include <vector>

#include "csrc/watch/checked_call.h"
#include "csrc/watch/fork_safe_mutex.h"
#include "csrc/watch/running.h"

#ifndef NDEBUG
#error "RecordFunction's layout depends on NDEBUG, and libtorch is built with it: pass -DNDEBUG."
#endif

namespace opvet {
namespace {

using Values = c10::ArrayRef<const c10::IValue>;

struct Subscriber {
  std::shared_ptr<CallSink> sink;
  ObserverOptions options;
};

// Replaced, never edited, so that a call in flight keeps the one that it started with.
struct Audience {
  bool AnyWants(bool ObserverOptions::* option) const {
    return std::ranges::any_of(subscribers, [&](const Subscriber& s) { return s.options.*option; });
  }

  std::vector<Subscriber> subscribers;
};

struct Registry {
  // Never destroyed: other threads may call operators while the process exits.
  static Registry& Get() {
    static Registry& registry = *new Registry;
    return registry;
  }

  // Under ForkSafeMutex.
  std::shared_ptr<const Audience> audience = std::make_shared<Audience>();
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;

  std::atomic<uint64_t> version = 1;
  std::atomic<bool> builtin_operators = false;
};

class CallInFlight;

struct ThreadState {
  // Without the lock, unless the audience has changed.
  std::shared_ptr<const Audience> CurrentAudience() {
    Registry& registry = Registry::Get();
    if (version == registry.version) {
      if (auto current = audience.lock()) return current;
    }
    const std::lock_guard lock(ForkSafeMutex());
    version = registry.version;
    audience = registry.audience;
    return registry.audience;
  }

  std::weak_ptr<const Audience> audience;
  uint64_t version = 0;
  uint64_t collectives = 0;
  CallInFlight* innermost = nullptr;
  int covering = 0;  // The calls in flight whose check covers the builtin operators inside them.
};
thread_local ThreadState this_thread;

// A boxed call exposes the caller's whole stack, of which the top belongs to the operator.
Values Top(Values stack, size_t count) {
  TORCH_CHECK(stack.size() >= count, "the dispatcher showed ", stack.size(), " of ", count,
              " values");
  return stack.slice(stack.size() - count);
}

Values ArgumentsOf(const at::RecordFunction& record, const OperatorInfo& op) {
  return Top(record.inputs(), op.contract.arguments.size());
}

Values ResultsOf(const at::RecordFunction& record, const OperatorInfo& op) {
  return Top(Values(record.outputs().data(), record.outputs().size()), op.contract.results.size());
}

// A wrapper subclass or a fake tensor: the real work is done by the calls inside.
bool IsHollow(const Operand& operand) {
  return operand.tensor.key_set().has(c10::DispatchKey::Python) &&
         !Footprint(operand.tensor).known();
}

// Whether the call is no real one: torch.compile traces with fake tensors, whose kernels run with
// the Meta key included. And each torch.func transform unwraps the tensors and calls again.
bool IsRehearsal() {
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  if (included.has(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) return true;
  return included.has(c10::DispatchKey::Meta) ||
         (included.has(c10::DispatchKey::Python) &&
          c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE));
}

// A call that nobody wants checked, and whose writes must not be blamed on another.
class Bystander : public at::ObserverContext {
 public:
  explicit Bystander(std::shared_ptr<const OperatorInfo> op) : op_(std::move(op)) {}

  void Announce(const Operands& arguments) {
    if (op_->writes) notice_.Post(arguments, op_->contract);
    if (op_->collective) buffers_ = std::make_unique<Operands>(arguments);
  }

  virtual void End(const at::RecordFunction& record) {
    if (buffers_ && Returned()) NoteTransfer(*buffers_, ResultsOf(record, *op_));
  }

 protected:
  bool Returned() const { return std::uncaught_exceptions() == exceptions_at_start_; }

  const std::shared_ptr<const OperatorInfo> op_;

 private:
  const int exceptions_at_start_ = std::uncaught_exceptions();
  WriteNotice notice_;
  std::unique_ptr<Operands> buffers_;
};

class CallInFlight final : public Bystander {
 public:
  CallInFlight(std::shared_ptr<const OperatorInfo> op, ThreadState& thread)
      : Bystander(std::move(op)),
        thread_(thread),
        audience_(thread.CurrentAudience()),
        collectives_at_start_(thread.collectives),
        running_(op_->name),
        outer_(std::exchange(thread.innermost, this)) {}
  ~CallInFlight() override {
    thread_.covering -= covers_;
    thread_.innermost = outer_;
  }

  // Each thread keeps one block: at this size, malloc would cost as much as the fingerprints.
  static void* operator new(size_t size) {
    void* block = spare.release();
    return block != nullptr ? block : ::operator new(size);
  }
  static void operator delete(void* block) { spare.reset(block); }

  // A dispatch mode, a subclass, autocast or an autograd kernel calls the operator once more. With
  // the same tensors, that is this call. And for wrappers, that call stands in for this one.
  bool IsRepeatedBy(const OperatorInfo& op, const at::RecordFunction& record) {
    if (op_.get() != &op || !check_) return false;
    superseded_ = !covers_ && live_;
    const auto same = [](const Operand& a, const Operand& b) { return a.tensor.is_same(b.tensor); };
    return covers_ &&
           std::ranges::equal(check_->arguments(), OperandsOf(ArgumentsOf(record, op)), same);
  }

  void Start(const at::RecordFunction& record) {
    Guarded([&] {
      const Values values = ArgumentsOf(record, *op_);
      if (!op_->builtin) {
        const at::DisableRecordFunctionGuard unobserved;
        Deliver([&](CallSink& sink) { sink.OnCustomCall(*op_, values); });
      }
      Operands arguments = OperandsOf(values);
      Announce(arguments);
      covers_ = std::ranges::none_of(arguments, IsHollow);
      thread_.covering += covers_;
      check_.emplace(std::move(arguments), &op_->contract, live_);
    });
  }

  void End(const at::RecordFunction& record) override {
    // An operator that throws has made no promise.
    if (!check_ || !Returned()) return;
    Guarded([&] {
      Bystander::End(record);
      const Operands results = OperandsOf(ResultsOf(record, *op_));
      const CallRecord call{op_, check_->Finish(op_->contract, results, !op_->builtin),
                            thread_.collectives != collectives_at_start_};
      if (superseded_ && !call.effects.Violates()) return;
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
    for (const Subscriber& subscriber : audience_->subscribers) {
      if (!op_->builtin || subscriber.options.builtin_operators) message(*subscriber.sink);
    }
  }

  struct Free {
    void operator()(void* block) const { ::operator delete(block); }
  };
  static thread_local std::unique_ptr<void, Free> spare;

  ThreadState& thread_;
  const std::shared_ptr<const Audience> audience_;
  const uint64_t collectives_at_start_;
  const Running running_;
  CallInFlight* const outer_;
  const bool live_ = !audience_->AnyWants(&ObserverOptions::exhaustive);
  bool covers_ = false, superseded_ = false;
  std::optional<CheckedCall> check_;
};
thread_local std::unique_ptr<void, CallInFlight::Free> CallInFlight::spare;

std::unique_ptr<at::ObserverContext> OnStart(const at::RecordFunction& record) {
  const std::shared_ptr<const OperatorInfo>& op = OperatorInfoOf(record);
  if (!op || (op->builtin && op->composite)) return nullptr;
  ThreadState& thread = this_thread;
  thread.collectives += op->collective;
  const bool covered = op->builtin && thread.covering > 0;
  if (covered && !op->collective) return nullptr;
  const bool wanted = !op->builtin || (!covered && Registry::Get().builtin_operators);
  if (!wanted && !op->writes) return nullptr;
  if (IsRehearsal()) return nullptr;
  if (!wanted) {
    auto call = std::make_unique<Bystander>(op);
    call->Announce(OperandsOf(ArgumentsOf(record, *op)));
    return call;
  }
  if (thread.innermost && thread.innermost->IsRepeatedBy(*op, record)) return nullptr;
  auto call = std::make_unique<CallInFlight>(op, thread);
  call->Start(record);
  return call;
}

void OnEnd(const at::RecordFunction& record, at::ObserverContext* context) {
  if (context != nullptr) static_cast<Bystander*>(context)->End(record);
}

// Returns the audience that it replaces, to be released without the lock.
template <typename Edit>
std::shared_ptr<const Audience> EditAudience(Edit edit) {
  Registry& registry = Registry::Get();
  const std::lock_guard lock(ForkSafeMutex());
  auto audience = std::make_shared<Audience>(*registry.audience);
  edit(audience->subscribers);
  if (registry.audience->subscribers.empty()) {
    registry.callback = at::addGlobalCallback(at::RecordFunctionCallback(OnStart, OnEnd)
                                                  .needsInputs(true)
                                                  .needsOutputs(true)
                                                  .scopes({at::RecordScope::FUNCTION}));
  } else if (audience->subscribers.empty()) {
    at::removeCallback(registry.callback);
  }
  registry.builtin_operators = audience->AnyWants(&ObserverOptions::builtin_operators);
  ++registry.version;
  return std::exchange(registry.audience, std::move(audience));
}

}  // namespace

Observer::Observer(std::shared_ptr<CallSink> sink, ObserverOptions options)
    : sink_(std::move(sink)) {
  EditAudience([&](std::vector<Subscriber>& all) { all.push_back({sink_, options}); });
}

Observer::~Observer() {
  const auto before = EditAudience([&](std::vector<Subscriber>& all) {
    all.erase(std::ranges::find(all, sink_, &Subscriber::sink));
  });
  if (before->subscribers.size() == 1) ForgetTransfers();
}

bool Observer::SeesThisThread() { return at::isRecordFunctionEnabled(); }

uint64_t Observer::Collectives() { return this_thread.collectives; }

}  // namespace opvet
