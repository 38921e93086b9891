#include "csrc/guard/guard.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>

#include <string>
#include <thread>
#include <vector>

namespace opvet {
namespace {

constexpr Word kPoison = 0xabcd;

at::Tensor Bytes(int64_t size) { return at::empty({size}, at::kByte); }
uint8_t* Data(const at::Tensor& tensor) { return static_cast<uint8_t*>(tensor.data_ptr()); }

// The parameter sends the CPU down the path of the other devices.
class EitherPath : public testing::TestWithParam<bool> {
 protected:
  GuardOptions Options() const { return {.poison = kPoison, .cpu_as_device = GetParam()}; }
};
INSTANTIATE_TEST_SUITE_P(Guard, EitherPath, testing::Bool());

TEST_P(EitherPath, PoisonsWithoutChangingWhatATensorCanSeeOfItsStorage) {
  Guard guard(Options());
  const at::Tensor tensor = at::empty_like(Bytes(101));
  EXPECT_EQ(FindDamage({Data(tensor) - 64, 101 + 128}, kPoison), std::nullopt);
  EXPECT_EQ(tensor.storage().nbytes(), 101u);
  EXPECT_EQ(tensor.storage_offset(), 0);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(Data(tensor)) % 64, 0u);
  tensor.fill_(1);
  tensor.resize_({5000});
  EXPECT_EQ(Data(tensor)[100], 1);
  EXPECT_TRUE(guard.Inspect().empty());
}

TEST_P(EitherPath, FindsAWriteOnEitherSideAlsoOnceTheTensorIsGone) {
  for (const int64_t offset : {-4096, -1, 101, 102, 101 + 4095}) {
    Guard guard(Options());
    Data(Bytes(101))[offset] = 0;
    const std::vector<Breach> found = guard.Inspect();
    ASSERT_EQ(found.size(), 1u);
    EXPECT_EQ(found[0].size, 101u);
    EXPECT_EQ(found[0].bytes, (ByteRange{offset, offset + 1}));
  }
}

TEST_P(EitherPath, PaintsAndFencesALargeAllocationWithZerosToo) {
  constexpr int64_t kSize = (5 << 20) + 1;
  for (const Word poison : {kPoison, Word{0}, kPoison}) {
    Guard guard({.poison = poison, .cpu_as_device = GetParam()});
    const at::Tensor tensor = Bytes(kSize);
    EXPECT_EQ(FindDamage({Data(tensor) - 64, kSize + 128}, poison), std::nullopt);
    Data(tensor)[kSize] = 1;
    const std::vector<Breach> found = guard.Inspect();
    ASSERT_EQ(found.size(), 1u);
    EXPECT_EQ(found[0].bytes, (ByteRange{kSize, kSize + 1}));
  }
}

TEST_P(EitherPath, KeepsABreachThatLeavesTheQuarantine) {
  Guard guard(Options());
  Data(Bytes(8))[8] = 0;
  for (int i = 0; i < 6; ++i) Bytes(16 << 20);
  EXPECT_EQ(guard.Inspect().size(), 1u);
}

TEST_P(EitherPath, CountsWhatIsInUseAlsoOnceClosed) {
  Guard guard(Options());
  at::Tensor kept = Bytes(100);
  Bytes(50);
  guard.Close();
  kept.fill_(3);
  EXPECT_EQ(guard.LiveBytes(), 100u);
  kept.reset();
  EXPECT_EQ(guard.LiveBytes(), 0u);
}

TEST_P(EitherPath, PoisonsOnlyThePartsThatAreChosen) {
  std::vector<std::string> makers;
  GuardOptions options = Options();
  options.choose = [&](const Request& request) {
    makers.emplace_back(request.builtin_operator);
    return request.serial == 0 ? kFresh : kFences;
  };
  Guard guard(options);
  const at::Tensor first = Bytes(2);
  const at::Tensor second = at::empty_like(first);
  EXPECT_EQ(makers, (std::vector<std::string>{"aten::empty", "aten::empty_like"}));
  EXPECT_TRUE(Data(first)[0] != 0 && Data(first)[2] == 0);
  EXPECT_TRUE(Data(second)[0] == 0 && Data(second)[2] != 0);
}

TEST(Guard, UsesAFreedBlockAgainAndLeavesNothingOfItsContents) {
  for (const int64_t size : {101, 5 << 20}) {
    Guard guard({.poison = 0, .inspect = false});
    const uint8_t* used = nullptr;
    for (int turn = 0; turn < 2; ++turn) {
      const at::Tensor tensor = Bytes(size);
      EXPECT_EQ(FindDamage({Data(tensor) - 1, static_cast<size_t>(size) + 2}, 0), std::nullopt);
      EXPECT_TRUE(turn == 0 || Data(tensor) == used);
      used = Data(tensor);
      Data(tensor)[-1] = Data(tensor)[0] = Data(tensor)[size] = 1;
    }
  }
}

TEST(Guard, PoisonsFreedMemoryAndFindsAWriteToIt) {
  Guard guard({.poison = kPoison});
  uint8_t* const dangling = Data(Bytes(16).fill_(1));
  EXPECT_EQ(FindDamage({dangling, 16}, kPoison), std::nullopt);
  dangling[5] = 0;
  ASSERT_EQ(guard.Inspect().size(), 1u);
  EXPECT_EQ(guard.Inspect()[0].bytes, (ByteRange{5, 6}));
}

TEST(Guard, WatchesWhatAnOuterGuardAllocatedAndThenRestoresItsFences) {
  Guard outer({.inspect = false});
  const at::Tensor workspace = Bytes(16);
  Guard inner({.poison = kPoison});
  EXPECT_TRUE(inner.Inspect().empty());
  Data(workspace)[16] = 0;
  ASSERT_EQ(inner.Inspect().size(), 1u);
  EXPECT_EQ(inner.Inspect()[0].serial, Breach::kOlder);
  inner.Close();
  EXPECT_EQ(FindDamage({Data(workspace) + 16, 64}, 0), std::nullopt);
  EXPECT_EQ(Data(Bytes(1))[0], 0);
}

TEST(Guard, RawAllocationsMayCrossItsOpeningAndClosing) {
  Guard({}).Close();
  c10::Allocator& allocator = *c10::GetCPUAllocator();
  void* const before = allocator.raw_allocate(10);
  Guard guard({});
  void* const during = allocator.raw_allocate(20);
  allocator.raw_deallocate(before);
  guard.Close();
  EXPECT_EQ(guard.LiveBytes(), 20u);
  allocator.raw_deallocate(during);
  EXPECT_EQ(guard.LiveBytes(), 0u);
}

TEST(Guard, OpensAndClosesWhileOtherThreadsAllocate) {
  std::vector<std::jthread> threads;
  for (int i = 0; i < 3; ++i) {
    threads.emplace_back([](const std::stop_token& stop) {
      while (!stop.stop_requested()) Bytes(100).fill_(7);
    });
  }
  for (int i = 0; i < 300; ++i) {
    Guard guard({.poison = kPoison});
    std::this_thread::yield();
    ASSERT_TRUE(guard.Inspect().empty());
  }
}

}  // namespace
}  // namespace opvet
