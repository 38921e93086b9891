#include "csrc/guard/tracker.h"

#include <algorithm>
#include <bit>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "csrc/guard/device_memory.h"
#include "csrc/guard/dispatch_hook.h"

namespace opvet {
namespace {

// A fence is as wide as its allocation, within these bounds. The least holds a block of 1024
// floats, and keeps any alignment. The greatest bounds the cost for large tensors.
constexpr size_t kLeastFence = size_t{4} << 10;
constexpr size_t kGreatestFence = size_t{256} << 10;

// A dangling pointer is used soon after the free, so a short memory of frees is enough.
constexpr size_t kQuarantineBytes = size_t{64} << 20;

// A cached workspace is older than the guard that should see it overrun. There can be many such
// blocks, so only the cache line on either side is watched.
constexpr int64_t kTripwireBytes = 64;
// Small but not zero in every floating-point type: storing a zero and adding both change it.
constexpr Word kTripwire = 0x3c3c;

size_t FenceFor(size_t size) {
  return std::bit_ceil(std::clamp(size, kLeastFence, kGreatestFence));
}

}  // namespace

struct Block {
  std::unique_ptr<Memory> memory;
  std::shared_ptr<AllocationTracker> tracker;
  int64_t serial = 0;
  int64_t size = 0;
  int64_t fence = 0;
  Word fence_word = 0;
  Word freed_word = 0;
  bool painted_as_freed = false;
  const AllocationTracker* watcher = nullptr;  // The later tracker whose tripwires it carries.

  ByteRange Before(int64_t width) const { return {fence - width, fence}; }
  ByteRange Inside() const { return {fence, fence + size}; }
  ByteRange After(int64_t width) const { return {fence + size, fence + size + width}; }
  size_t Total() const { return size + 2 * fence; }

  void PaintFences(int64_t width, Word word) {
    memory->Paint(Before(width), word);
    memory->Paint(After(width), word);
  }

  void Check(ByteRange range, Word word, int64_t as_serial, std::vector<Breach>& found) const {
    if (const auto damage = memory->FindDamage(range, word)) {
      found.push_back({.serial = as_serial,
                       .address = std::bit_cast<uintptr_t>(memory->data() + fence),
                       .size = static_cast<size_t>(size),
                       .bytes = {damage->begin - fence, damage->end - fence}});
    }
  }

  void CheckAll(std::vector<Breach>& found) const {
    Check(After(fence), fence_word, serial, found);
    Check(Before(fence), fence_word, serial, found);
    if (painted_as_freed) Check(Inside(), freed_word, serial, found);
  }
};

namespace {

struct Table {
  std::mutex mutex;
  std::unordered_map<void*, std::shared_ptr<Block>> live;
  std::vector<std::shared_ptr<AllocationTracker>> open;

  // Never destroyed: tensors are still being freed while the process exits.
  static Table& Get() {
    static Table& table = *new Table;
    return table;
  }
};

// Spares the lock to every allocation that is made while no guard is open.
constinit std::atomic<bool> any_open = false;

}  // namespace

AllocationTracker::AllocationTracker(GuardOptions options) : options_(std::move(options)) {}

std::shared_ptr<AllocationTracker> AllocationTracker::Open(GuardOptions options) {
  auto tracker = std::make_shared<AllocationTracker>(std::move(options));
  Table& table = Table::Get();
  const std::lock_guard lock(table.mutex);
  if (tracker->options_.inspect) {
    for (const auto& [address, block] : table.live) {
      const bool inspected = block->tracker->open_ && block->tracker->options_.inspect;
      if (inspected || block->watcher != nullptr || !block->memory->on_host()) continue;
      block->watcher = tracker.get();
      block->PaintFences(kTripwireBytes, kTripwire);
    }
  }
  table.open.push_back(tracker);
  any_open = true;
  return tracker;
}

void AllocationTracker::Close() {
  std::deque<std::shared_ptr<Block>> freed;  // Destroyed after the lock is dropped.
  Table& table = Table::Get();
  const std::lock_guard lock(table.mutex);
  if (!std::exchange(open_, false)) return;
  if (options_.inspect) {
    for (const auto& [address, block] : table.live) {
      if (block->watcher != this) continue;
      block->watcher = nullptr;
      block->PaintFences(kTripwireBytes, block->fence_word);
    }
  }
  freed.swap(quarantine_);
  quarantined_bytes_ = 0;
  std::erase(table.open, shared_from_this());
  any_open = !table.open.empty();
}

std::shared_ptr<AllocationTracker> AllocationTracker::Current() {
  if (!any_open) return nullptr;
  Table& table = Table::Get();
  const std::lock_guard lock(table.mutex);
  return table.open.empty() ? nullptr : table.open.back();
}

void* AllocationTracker::Admit(Allocate allocate, size_t size) {
  if (options_.inspect) TrimQuarantine();
  const int64_t serial = next_serial_++;
  unsigned parts = kAllParts;
  if (options_.choose) {
    const OperatorsInFlight& operators = OperatorsInFlight::OnThisThread();
    parts = options_.choose({serial, size, operators.builtin, operators.custom});
  }
  const Word poison = options_.poison ^ (options_.vary_poison ? serial & 0xff : 0);
  const auto word_for = [&](Part part) { return parts & part ? poison : Word{0}; };

  std::unique_ptr<Memory> memory = allocate(size + 2 * FenceFor(size), word_for(kFences));
  auto block = std::make_shared<Block>(Block{.memory = std::move(memory),
                                             .tracker = shared_from_this(),
                                             .serial = serial,
                                             .size = static_cast<int64_t>(size),
                                             .fence = static_cast<int64_t>(FenceFor(size)),
                                             .fence_word = word_for(kFences),
                                             .freed_word = word_for(kFreed)});
  if (const Word fresh = word_for(kFresh); fresh != block->fence_word) {
    block->memory->Paint(block->Inside(), fresh);
  }

  void* const address = block->memory->data() + block->fence;
  Table& table = Table::Get();
  const std::lock_guard lock(table.mutex);
  table.live.emplace(address, std::move(block));
  live_bytes_ += size;
  allocated_ = {std::max(allocated_.largest, size), allocated_.total + size, allocated_.number + 1};
  return address;
}

AllocationTotals AllocationTracker::Allocated() const {
  const std::lock_guard lock(Table::Get().mutex);
  return allocated_;
}

bool AllocationTracker::Release(void* address) {
  std::shared_ptr<Block> block;  // Destroyed after the lock is dropped.
  Table& table = Table::Get();
  const std::lock_guard lock(table.mutex);
  auto entry = table.live.extract(address);
  if (entry.empty()) return false;
  block = std::move(entry.mapped());
  AllocationTracker& tracker = *block->tracker;
  tracker.live_bytes_ -= block->size;
  if (tracker.open_ && tracker.options_.inspect) {
    if (block->memory->on_host()) {
      block->memory->Paint(block->Inside(), block->freed_word);
      block->painted_as_freed = true;
    }
    tracker.quarantined_bytes_ += block->Total();
    tracker.quarantine_.push_back(block);
  }
  return true;
}

void AllocationTracker::TrimQuarantine() {
  Table& table = Table::Get();
  std::unique_lock lock(table.mutex);
  // An allocator may be called where no operator can be, so only a hook retires device memory.
  while (quarantined_bytes_ > kQuarantineBytes &&
         (quarantine_.front()->memory->on_host() || GuardAtWork::OnThisThread())) {
    std::shared_ptr<Block> block = std::move(quarantine_.front());
    quarantine_.pop_front();
    quarantined_bytes_ -= block->Total();
    lock.unlock();
    std::vector<Breach> found;
    block->CheckAll(found);
    block.reset();
    lock.lock();
    retired_.insert(retired_.end(), found.begin(), found.end());
  }
}

std::vector<Breach> AllocationTracker::Inspect() {
  std::vector<Breach> found;
  std::vector<std::shared_ptr<Block>> on_devices;
  {
    Table& table = Table::Get();
    const std::lock_guard lock(table.mutex);
    if (!open_ || !options_.inspect) return found;
    found = retired_;
    const auto check = [&](const std::shared_ptr<Block>& block) {
      block->memory->on_host() ? block->CheckAll(found) : on_devices.push_back(block);
    };
    std::ranges::for_each(quarantine_, check);
    for (const auto& [address, block] : table.live) {
      if (block->tracker.get() == this) {
        check(block);
      } else if (block->watcher == this) {
        block->Check(block->After(kTripwireBytes), kTripwire, Breach::kOlder, found);
        block->Check(block->Before(kTripwireBytes), kTripwire, Breach::kOlder, found);
      }
    }
  }
  std::vector<PaintedRange> fences;
  for (const auto& block : on_devices) {
    fences.push_back({block->memory.get(), block->Before(block->fence), block->fence_word});
    fences.push_back({block->memory.get(), block->After(block->fence), block->fence_word});
  }
  const std::vector<bool> intact = AreIntact(fences);
  for (size_t i = 0; i < on_devices.size(); ++i) {
    if (!intact[2 * i] || !intact[2 * i + 1]) on_devices[i]->CheckAll(found);
  }
  std::ranges::stable_sort(found, {}, &Breach::serial);
  return found;
}

}  // namespace opvet
