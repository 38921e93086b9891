// A sink that keeps the records of one short run, for a reader to collect.
#pragma once

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "csrc/watch/observer.h"

namespace opvet {

class CallLog final : public CallSink {
 public:
  void OnCall(const CallRecord& record) override {
    // Most of PyTorch's own calls write and alias nothing, and would only fill the log.
    const Effects& effects = record.effects;
    if (record.op->builtin && effects.writes.empty() && effects.aliases.empty()) return;
    const std::lock_guard lock(mutex_);
    records_.push_back(record);
  }

  void OnFailure(const OperatorInfo& op, const std::string& reason) override {
    const std::lock_guard lock(mutex_);
    failures_.push_back(op.name + ": " + reason);
  }

  std::vector<CallRecord> TakeRecords() {
    const std::lock_guard lock(mutex_);
    return std::exchange(records_, {});
  }

  std::vector<std::string> TakeFailures() {
    const std::lock_guard lock(mutex_);
    return std::exchange(failures_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<CallRecord> records_;
  std::vector<std::string> failures_;
};

}  // namespace opvet
