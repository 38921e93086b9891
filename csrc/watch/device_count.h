// How many comparisons came out different, counted on the devices that made them.
#pragma once

#include <atomic>
#include <map>

#include "csrc/contract/call_check.h"

namespace opvet {

// Any thread may use it.
class DeviceCount {
 public:
  // Queues the work on the current stream. The process's first call for a device, and every 1024th
  // DeviceCount's, waits for fresh counters; no other call waits.
  void Add(const Comparison& comparison);

  // Waits for all streams of the devices concerned. During a graph capture, which that would
  // spoil, it gives the last value read.
  int64_t Read();

 private:
  struct Counter {
    explicit Counter(at::Tensor zero) : on_device(std::move(zero)) {}

    at::Tensor on_device;  // One int32.
    std::atomic<int64_t> last_read = 0;
  };

  std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, Counter> counters_;
};

}  // namespace opvet
