#include "csrc/guard/device_memory.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "csrc/kernels/capture.h"

namespace opvet {
namespace {

// Thousands of small tensors for each wait, and a small part of any GPU's memory.
constexpr size_t kMostHeldBytes = size_t{64} << 20;

// Blocks up to the first size are painted ahead, up to the second at a time and the third in all.
constexpr size_t kLargestStocked = size_t{2} << 20;
constexpr size_t kMostRefillBytes = size_t{8} << 20, kMostStockBytes = size_t{64} << 20;
// What AreIntact copies to the host at a time.
constexpr int64_t kMostCopiedBytes = int64_t{16} << 20;

thread_local bool at_work = false;

void WaitForDevice(c10::Device device) {
  if (!device.is_cpu())
    c10::impl::VirtualGuardImpl(device.type()).synchronizeDevice(device.index());
}

// Unused blocks of one size and paint.
struct Stock {
  std::vector<at::Tensor> blocks;
  size_t refill = 1;  // It doubles, so that no more are painted in vain than are used.
  uint64_t last_use = 0;
};

// The caching allocator hands a freed block only to the stream that it was allocated on. So all
// that has to wait for a block's last use is the guard's own next allocation.
struct DevicePool {
  // Gives up the stocks that have gone unused the longest. The caller frees their blocks.
  std::vector<at::Tensor> MakeRoom(size_t bytes) {
    std::vector<at::Tensor> dropped;
    while (stock_bytes + bytes > kMostStockBytes) {
      auto& [kind, stock] = *std::ranges::min_element(stocks, {}, [](const auto& entry) {
        return std::pair(entry.second.blocks.empty(), entry.second.last_use);
      });
      stock_bytes -= stock.blocks.size() * kind.first;
      std::ranges::move(stock.blocks, std::back_inserter(dropped));
      stock = {};
    }
    return dropped;
  }

  std::optional<c10::Stream> stream;  // The CPU has none.
  std::vector<at::Tensor> held;
  size_t held_bytes = 0;
  std::map<std::pair<size_t, Word>, Stock> stocks;  // Only while memory is held back.
  size_t stock_bytes = 0;
  uint64_t uses = 0;
  // How often memory has gone back to the allocator unwaited for, and how often before a wait.
  uint64_t returns = 0, returns_waited_for = 0;
};

struct DevicePools {
  // Never destroyed: tensors are still being freed while the process exits.
  static DevicePools& Get() {
    static DevicePools& pools = *new DevicePools;
    return pools;
  }

  // Its holder allocates and frees no tensor: the allocator's memory history would want the GIL.
  std::mutex mutex;
  std::unordered_map<c10::Device, DevicePool> of_device;
  int holds = 0;
};

std::optional<c10::Stream> GuardStream(c10::Device device) {
  if (device.is_cpu()) return std::nullopt;
  DevicePools& pools = DevicePools::Get();
  const std::lock_guard lock(pools.mutex);
  std::optional<c10::Stream>& stream = pools.of_device[device].stream;
  if (!stream) {
    // torch hands its streams out in turn, and few programs ask for those of high priority.
    stream = c10::impl::VirtualGuardImpl(device.type())
                 .getStreamFromGlobalPool(device, /*isHighPriority=*/true);
  }
  return stream;
}

// Afterwards no stream still uses what the allocator may give to the guard's stream.
void MakeReuseSafe(c10::Device device) {
  std::vector<at::Tensor> freed;
  DevicePools& pools = DevicePools::Get();
  std::unique_lock lock(pools.mutex);
  DevicePool& pool = pools.of_device[device];
  const uint64_t returns = pool.returns;
  if (returns == pool.returns_waited_for && pool.held_bytes <= kMostHeldBytes) return;
  freed.swap(pool.held);
  pool.held_bytes = 0;
  lock.unlock();
  WaitForDevice(device);
  lock.lock();
  pool.returns_waited_for = returns;
}

// While this lives, work on the device goes to the guard's stream.
class OnGuardStream {
 public:
  explicit OnGuardStream(c10::Device device)
      : relaxed_(device), stream_(GuardStream(device)), on_stream_(stream_) {}

  void Paint(const at::Tensor& bytes, ByteRange range, Word word) const {
    const auto halves = std::bit_cast<std::array<uint8_t, 2>>(word);
    const int64_t step = halves[0] == halves[1] ? 1 : 2;
    for (int64_t first = range.begin; first < range.begin + step; ++first) {
      bytes.slice(0, first, range.end, step).fill_(halves[first % 2]);
    }
  }

  void Wait() const {
    if (!stream_) return;
    // torch.cuda.set_sync_debug_mode would take a wait for the stream itself for the operator's.
    c10::Event painted(stream_->device_type());
    painted.record(*stream_);
    painted.synchronize();
  }

 private:
  const GuardAtWork scope_;
  const kernels::RelaxedCaptureMode relaxed_;
  const std::optional<c10::Stream> stream_;
  const c10::OptionalStreamGuard on_stream_;
};

std::vector<at::Tensor> PaintBlocks(c10::Device device, size_t size, Word word, size_t count) {
  const OnGuardStream stream(device);
  MakeReuseSafe(device);
  const auto bytes = static_cast<int64_t>(size);
  std::vector<at::Tensor> blocks;
  while (blocks.size() < count) {
    blocks.push_back(at::empty({bytes}, at::TensorOptions(device).dtype(at::kByte)));
    stream.Paint(blocks.back(), {0, bytes}, word);
  }
  stream.Wait();
  return blocks;
}

// At least `size` bytes, and a whole number of words.
at::Tensor TakePaintedBlock(c10::Device device, size_t size, Word word) {
  if (size > kLargestStocked) return PaintBlocks(device, size + size % 2, word, 1)[0];
  size = std::bit_ceil(size);
  DevicePools& pools = DevicePools::Get();
  std::unique_lock lock(pools.mutex);
  DevicePool& pool = pools.of_device[device];
  if (Stock& stock = pool.stocks[{size, word}]; stock.blocks.empty()) {
    const size_t count = pools.holds > 0 ? stock.refill : 1;
    stock.refill = std::min(2 * stock.refill, kMostRefillBytes / size);
    std::vector<at::Tensor> dropped = pool.MakeRoom(count * size);
    lock.unlock();
    dropped.clear();
    std::vector<at::Tensor> blocks = PaintBlocks(device, size, word, count);
    lock.lock();
    std::ranges::move(blocks, std::back_inserter(pool.stocks[{size, word}].blocks));
    pool.stock_bytes += count * size;
  }
  Stock& stock = pool.stocks[{size, word}];
  stock.last_use = ++pool.uses;
  at::Tensor block = std::move(stock.blocks.back());
  stock.blocks.pop_back();
  pool.stock_bytes -= size;
  return block;
}

// The range, widened to whole words, so that a copy has them at even addresses too.
ByteRange InWords(ByteRange range) {
  return {range.begin - range.begin % 2, range.end + range.end % 2};
}

// `copy` starts at InWords(range).
std::optional<ByteRange> FindDamageInCopy(const uint8_t* copy, ByteRange range, Word word) {
  const auto damage =
      FindDamage({copy + range.begin % 2, static_cast<size_t>(range.end - range.begin)}, word);
  if (!damage) return std::nullopt;
  return ByteRange{range.begin + damage->begin, range.begin + damage->end};
}

class DeviceMemory final : public Memory {
 public:
  explicit DeviceMemory(at::Tensor bytes) : bytes_(std::move(bytes)) {}

  ~DeviceMemory() override {
    DevicePools& pools = DevicePools::Get();
    const std::lock_guard lock(pools.mutex);
    DevicePool& pool = pools.of_device[bytes_.device()];
    if (pools.holds == 0) {
      ++pool.returns;
    } else {
      pool.held_bytes += bytes_.nbytes();
      pool.held.push_back(std::move(bytes_));
    }
  }

  uint8_t* data() const override { return bytes_.mutable_data_ptr<uint8_t>(); }
  bool on_host() const override { return false; }

  c10::Device device() const { return bytes_.device(); }

  at::Tensor Words(ByteRange range) const {
    return bytes_.slice(0, InWords(range).begin, InWords(range).end);
  }

  void Paint(ByteRange range, Word word) override {
    const OnGuardStream stream(device());
    stream.Paint(bytes_, range, word);
    stream.Wait();
  }

  std::optional<ByteRange> FindDamage(ByteRange range, Word word) const override {
    const GuardAtWork scope;
    WaitForDevice(device());  // The kernel under test may run on any stream.
    const at::Tensor copy = Words(range).cpu();
    return FindDamageInCopy(copy.const_data_ptr<uint8_t>(), range, word);
  }

 private:
  at::Tensor bytes_;
};

}  // namespace

GuardAtWork::GuardAtWork() : was_at_work_(std::exchange(at_work, true)) {}

GuardAtWork::~GuardAtWork() { at_work = was_at_work_; }

bool GuardAtWork::OnThisThread() { return at_work; }

DeviceMemoryHold::DeviceMemoryHold() {
  DevicePools& pools = DevicePools::Get();
  const std::lock_guard lock(pools.mutex);
  ++pools.holds;
}

DeviceMemoryHold::~DeviceMemoryHold() {
  std::vector<std::vector<at::Tensor>> freed;  // Destroyed after the lock is dropped.
  DevicePools& pools = DevicePools::Get();
  const std::lock_guard lock(pools.mutex);
  if (--pools.holds > 0) return;
  for (auto& [device, pool] : pools.of_device) {
    pool.returns += !pool.held.empty();
    pool.held_bytes = 0;
    freed.push_back(std::exchange(pool.held, {}));
    for (auto& [kind, stock] : pool.stocks) freed.push_back(std::move(stock.blocks));
    pool.stocks.clear();
    pool.stock_bytes = 0;
  }
}

std::unique_ptr<Memory> AllocateOnDevice(c10::Device device, size_t size, Word word) {
  return std::make_unique<DeviceMemory>(TakePaintedBlock(device, size, word));
}

std::vector<bool> AreIntact(std::span<const PaintedRange> ranges) {
  const GuardAtWork scope;
  const auto memory_of = [&](size_t i) {
    return static_cast<const DeviceMemory*>(ranges[i].memory);
  };
  std::vector<bool> intact;
  while (intact.size() < ranges.size()) {
    const c10::Device device = memory_of(intact.size())->device();
    std::vector<at::Tensor> parts;
    int64_t bytes = 0;
    for (size_t i = intact.size();
         i < ranges.size() && memory_of(i)->device() == device && bytes < kMostCopiedBytes; ++i) {
      bytes += parts.emplace_back(memory_of(i)->Words(ranges[i].range)).numel();
    }
    WaitForDevice(device);
    const at::Tensor copy = at::cat(parts).cpu();
    const uint8_t* next = copy.const_data_ptr<uint8_t>();
    for (const at::Tensor& part : parts) {
      const PaintedRange& painted = ranges[intact.size()];
      intact.push_back(!FindDamageInCopy(next, painted.range, painted.word));
      next += part.numel();
    }
  }
  return intact;
}

}  // namespace opvet
