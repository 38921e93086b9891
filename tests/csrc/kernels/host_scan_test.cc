#include "csrc/kernels/host_scan.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "tests/csrc/kernels/views.h"

namespace opvet::kernels::testing {
namespace {

// The bounds of one to four shares, some of which may be empty.
Ints RandomCuts(Random& random, int64_t bytes) {
  Ints cuts = {0, bytes};
  for (int64_t n = Between(random, 0, 3); n > 0; --n) cuts.push_back(Between(random, 0, bytes));
  std::ranges::sort(cuts);
  return cuts;
}

TEST(RowKernels, EndWithThePortableOne) { EXPECT_STREQ(RowKernels().back().name, "portable"); }

TEST(RowKernels, NumberRowsPast32Bits) {
  const std::vector<std::byte> ones(40 * kRowBytes, std::byte{0xFF});
  for (const int64_t first : {(int64_t{1} << 31) - 20, (int64_t{1} << 32) - 20}) {
    LaneSums expected = {};
    for (int r = 0; r < 40; ++r) {
      for (uint64_t& sum : expected) sum += uint64_t{RowKey(first + r)} * UINT32_MAX;
    }
    for (const RowKernel& kernel : RowKernels()) {
      LaneSums sums = {};
      AddBytes(kernel, ones.data(), first * kRowBytes, std::ssize(ones), sums);
      EXPECT_EQ(sums, expected) << kernel.name;
    }
  }
}

TEST(AddShare, GivesTheSameSumsForAnyInstructionSetAndAnyShares) {
  Random random(3);
  for (int trial = 0; trial < 1000; ++trial) {
    View view = RandomView(random);
    const ViewLoop loop = view.Loop();
    const LaneSums expected = ExpectedSums(view.data(), loop);
    for (const RowKernel& kernel : RowKernels()) {
      const Ints cuts = RandomCuts(random, loop.bytes);
      LaneSums sums = {};
      for (size_t i = 1; i < cuts.size(); ++i) {
        AddShare(kernel, view.data(), loop, cuts[i - 1], cuts[i], sums);
      }
      ASSERT_EQ(sums, expected) << kernel.name << ", trial " << trial;
    }
  }
}

TEST(CompareShare, FindsTheFirstDifferenceForAnyShares) {
  Random random(4);
  for (int trial = 0; trial < 1000; ++trial) {
    Pair pair(random);
    const PairLoop loop = pair.Loop();
    const Ints cuts = RandomCuts(random, loop.bytes);
    int64_t found = kNoDifference;
    for (size_t i = 1; i < cuts.size(); ++i) {
      found = std::min(
          found, CompareShare(pair.left.data(), pair.right.data(), loop, cuts[i - 1], cuts[i]));
    }
    ASSERT_EQ(found, pair.expected) << "trial " << trial;
  }
}

}  // namespace
}  // namespace opvet::kernels::testing
