// Puts operator calls, on every thread, through the contract check, and hands on the records.
#pragma once

#include <memory>
#include <string>

#include "csrc/contract/call_check.h"
#include "csrc/watch/operator_info.h"

namespace opvet {

struct CallRecord {
  std::shared_ptr<const OperatorInfo> op;
  Effects effects;
  bool communicated = false;  // It called a collective.
};

// Called from inside the dispatcher, on any thread, so it must not throw. The operators that it
// calls are not observed.
class CallSink {
 public:
  virtual ~CallSink() = default;

  // A custom operator is about to run.
  virtual void OnCustomCall(const OperatorInfo& op, c10::ArrayRef<const c10::IValue> arguments) {}

  // A call has returned. Inner calls come before the one that made them.
  virtual void OnCall(const CallRecord& record) = 0;

  // A call could not be checked. The dispatcher would swallow the exception.
  virtual void OnFailure(const OperatorInfo& op, const std::string& reason) = 0;
};

struct ObserverOptions {
  // Custom operators are checked at any depth. With this, so are PyTorch's own: the outermost that
  // is not composite, unless it runs inside a custom operator, whose own check covers it.
  bool builtin_operators = false;
  // For a short experiment, not a live program: also find out whether the declared writes took
  // place, wait for devices, and blame a call for every change, whoever else was writing.
  bool exhaustive = false;
};

// Observes while it lives. Any number can overlap, and each call is still measured once.
class Observer {
 public:
  Observer(std::shared_ptr<CallSink> sink, ObserverOptions options);
  ~Observer();

  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;

  // False when RecordFunction is switched off on this thread, which blinds every observer.
  static bool SeesThisThread();

  // Grows with each collective that this thread calls while there is an observer.
  static uint64_t Collectives();

 private:
  std::shared_ptr<CallSink> sink_;
};

}  // namespace opvet
