#include "csrc/guard/host_memory.h"

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <iterator>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

namespace opvet {
namespace {

// Blocks from this size on get mappings of their own. In malloc's heap, the small allocations
// between them keep what is freed from being used again, and a check needs twice the memory.
constexpr size_t kLeastMapped = size_t{256} << 10;
constexpr size_t kHugePage = size_t{2} << 20;

// So much may be held in all, however little is in use at once. Of blocks from malloc no more is
// kept, since its heap does not shrink again.
constexpr size_t kLeastPeak = size_t{16} << 20;
// Sizes are rounded up to one of this many between two powers of two, so that they meet again.
constexpr size_t kSizesPerOctave = 8;

struct Mapping {
  ~Mapping() {
    c10::profiledCPUMemoryReporter().Delete(start);
    munmap(start, length);
  }

  void* const start;
  const size_t length;
};

// Null if the system refuses. Only the first `used` bytes get huge pages.
c10::DataPtr MapZeros(size_t bytes, size_t used) {
  size_t length = bytes + kHugePage;
  void* data = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return {};
  std::unique_ptr<Mapping> mapping(new Mapping{data, length});
  c10::profiledCPUMemoryReporter().New(data, used);
  std::align(kHugePage, bytes, data, length);
  madvise(data, used - used % kHugePage, MADV_HUGEPAGE);  // Spares 511 page faults of 512.
  constexpr c10::DeleterFnPtr kUnmap = [](void* owner) { delete static_cast<Mapping*>(owner); };
  return {data, mapping.release(), kUnmap, c10::Device(c10::kCPU)};
}

size_t RoundedUp(size_t size) {
  const size_t step = std::max<size_t>(std::bit_floor(size) / kSizesPerOctave, 1);
  return (size + step - 1) / step * step;
}

// The blocks that it hands back for freeing are destroyed after its lock is dropped.
class HostPool {
 public:
  // Never destroyed: tensors are still being freed while the process exits.
  static HostPool& Get() {
    static HostPool& pool = *new HostPool;
    return pool;
  }

  // Null if none is kept. It has then made room for a new one.
  c10::DataPtr Take(size_t size) {
    std::vector<c10::DataPtr> freed;
    const std::lock_guard lock(mutex_);
    if (const auto found = kept_.find(size); found != kept_.end() && !found->second.empty()) {
      return Pop(*found);
    }
    const size_t most = std::max({peak_, used_ + size, kLeastPeak});
    for (auto largest = kept_.rbegin(); used_ + size + kept_bytes_ > most; ++largest) {
      while (!largest->second.empty() && used_ + size + kept_bytes_ > most) {
        freed.push_back(Pop(*largest));
      }
    }
    return {};
  }

  void NoteUse(size_t size) {
    const std::lock_guard lock(mutex_);
    peak_ = std::max(peak_, used_ += size);
  }

  void Return(size_t size, c10::DataPtr& block) {
    std::vector<c10::DataPtr> freed;
    const std::lock_guard lock(mutex_);
    used_ -= size;
    // The profiler would take a kept block for one in use.
    if (holds_ == 0 || c10::memoryProfilingEnabled()) return;
    kept_[size].push_back(std::move(block));
    kept_bytes_ += size;
    if (size < kLeastMapped) from_malloc_ += size;
    auto largest = std::reverse_iterator(kept_.lower_bound(kLeastMapped));
    for (; from_malloc_ > kLeastPeak; ++largest) {
      while (!largest->second.empty() && from_malloc_ > kLeastPeak) freed.push_back(Pop(*largest));
    }
  }

  void Hold() {
    const std::lock_guard lock(mutex_);
    ++holds_;
  }

  void Release() {
    Kept freed;
    const std::lock_guard lock(mutex_);
    if (--holds_ > 0) return;
    freed.swap(kept_);
    kept_bytes_ = from_malloc_ = peak_ = 0;
  }

 private:
  using Kept = std::map<size_t, std::vector<c10::DataPtr>>;

  c10::DataPtr Pop(Kept::value_type& of_size) {
    c10::DataPtr block = std::move(of_size.second.back());
    of_size.second.pop_back();
    kept_bytes_ -= of_size.first;
    if (of_size.first < kLeastMapped) from_malloc_ -= of_size.first;
    return block;
  }

  std::mutex mutex_;
  Kept kept_;
  size_t used_ = 0, kept_bytes_ = 0, from_malloc_ = 0, peak_ = 0;
  int holds_ = 0;
};

class HostMemory final : public Memory {
 public:
  HostMemory(c10::DataPtr block, size_t size) : block_(std::move(block)), size_(size) {
    HostPool::Get().NoteUse(size_);
  }
  ~HostMemory() override { HostPool::Get().Return(size_, block_); }

  uint8_t* data() const override { return static_cast<uint8_t*>(block_.get()); }
  bool on_host() const override { return true; }

  void Paint(ByteRange range, Word word) override { opvet::Paint(Bytes(range), word); }

  std::optional<ByteRange> FindDamage(ByteRange range, Word word) const override {
    const auto damage = opvet::FindDamage(Bytes(range), word);
    if (!damage) return std::nullopt;
    return ByteRange{range.begin + damage->begin, range.begin + damage->end};
  }

 private:
  std::span<uint8_t> Bytes(ByteRange range) const {
    return {data() + range.begin, data() + range.end};
  }

  c10::DataPtr block_;
  const size_t size_;
};

}  // namespace

HostMemoryHold::HostMemoryHold() { HostPool::Get().Hold(); }

HostMemoryHold::~HostMemoryHold() { HostPool::Get().Release(); }

std::unique_ptr<Memory> AllocateOnHost(c10::Allocator& allocator, size_t size, Word word) {
  const size_t rounded = RoundedUp(size);
  c10::DataPtr block = HostPool::Get().Take(rounded);
  bool is_painted = false;
  if (!block && rounded >= kLeastMapped) {
    block = MapZeros(rounded, size);
    is_painted = block && word == 0;
  }
  auto memory =
      std::make_unique<HostMemory>(block ? std::move(block) : allocator.allocate(rounded), rounded);
  if (!is_painted) memory->Paint({0, static_cast<int64_t>(size)}, word);
  return memory;
}

}  // namespace opvet
