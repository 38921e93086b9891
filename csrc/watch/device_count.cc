#include "csrc/watch/device_count.h"

#include <ATen/ops/zeros.h>

#include <future>

#include "csrc/contract/capture.h"
#include "csrc/kernels/tensor_access.h"
#include "csrc/watch/fork_safe_mutex.h"

namespace opvet {
namespace {

constexpr int64_t kBlockCounters = 1024;

// The copy returns once the zeros are there for every stream. It is made on a thread of its own,
// because torch.compile sends this thread's allocations to a graph's pool while it warms the graph
// up, and raises if one of them outlives the call.
at::Tensor FreshBlock(c10::Device device) {
  const auto make = [&] {
    const kernels::DirectDeviceScope scope(device);
    return at::zeros({kBlockCounters}, at::kInt).to(device);
  };
  return std::async(std::launch::async, make).get();
}

at::Tensor FreshCounter(c10::Device device) {
  struct Block {
    at::Tensor counters;
    int64_t used = kBlockCounters;
  };
  // Never destroyed: at exit, the device's allocator may be gone.
  static auto& blocks = *new std::unordered_map<c10::Device, Block>;

  at::Tensor counters;
  std::unique_lock lock(ForkSafeMutex());
  Block& block = blocks[device];
  at::Tensor spent;
  if (block.used == kBlockCounters) {
    lock.unlock();
    spent = FreshBlock(device);
    lock.lock();
    std::swap(spent, block.counters);
    block.used = 0;
  }
  counters = block.counters;
  const int64_t index = block.used++;
  lock.unlock();
  const kernels::DirectDeviceScope scope(device);
  return counters.narrow(0, index, 1);
}

}  // namespace

void DeviceCount::Add(const Comparison& comparison) {
  const c10::Device device = comparison.device;
  const std::pair key(device.type(), device.index());
  std::unique_lock lock(ForkSafeMutex());
  auto found = counters_.find(key);
  at::Tensor fresh;
  if (found == counters_.end()) {
    lock.unlock();
    fresh = FreshCounter(device);
    lock.lock();
    found = counters_.try_emplace(key, fresh).first;
  }
  lock.unlock();
  comparison.before.CountIfDifferent(comparison.after, found->second.on_device);
}

int64_t DeviceCount::Read() {
  std::vector<Counter*> counters;
  {
    const std::lock_guard lock(ForkSafeMutex());
    for (auto& [device, counter] : counters_) counters.push_back(&counter);
  }
  int64_t total = 0;
  for (Counter* counter : counters) {
    const c10::Device device = counter->on_device.device();
    if (!IsCapturing(device)) {
      const kernels::DirectDeviceScope scope(device);
      if (!device.is_cpu()) {
        c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
      }
      counter->last_read =
          static_cast<uint32_t>(*counter->on_device.cpu().const_data_ptr<int32_t>());
    }
    total += counter->last_read;
  }
  return total;
}

}  // namespace opvet
