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
};

// Called from inside the dispatcher, on any thread, so it must not throw or call an operator.
class CallSink {
 public:
  virtual ~CallSink() = default;

  // A call has returned. Inner calls come before the one that made them.
  virtual void OnCall(const CallRecord& record) = 0;

  // A call could not be checked. The dispatcher would swallow the exception.
  virtual void OnFailure(const OperatorInfo& op, const std::string& reason) = 0;
};

struct ObserverOptions {
  // Custom operators are checked at any depth. With this, so are PyTorch's own: the outermost that
  // is not composite, unless it runs inside a custom operator, whose own check covers it.
  bool builtin_operators = false;
  // Also find out whether the writes that a schema declares took place.
  bool measure_declared_writes = false;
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

 private:
  std::shared_ptr<CallSink> sink_;
};

}  // namespace opvet
