#include "csrc/kernels/byte_loop.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "tests/csrc/kernels/views.h"

namespace opvet::kernels::testing {
namespace {

Ints Visited(const ViewLoop& loop) {
  Ints offsets;
  for (int64_t p = 0; p < loop.bytes; ++p) offsets.push_back(loop.At(p).of[0]);
  return offsets;
}

Ints Distinct(Ints values) {
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
  return values;
}

TEST(LoopOverView, VisitsEveryByteOfTheViewAndNoOther) {
  Random random(1);
  for (int trial = 0; trial < 400; ++trial) {
    const View view = RandomView(random);
    ASSERT_EQ(Distinct(Visited(view.Loop())), Distinct(view.ByteOffsets())) << "trial " << trial;
  }
}

TEST(LoopOverView, MakesOneRunOfPermutedExpandedAndUnfoldedViews) {
  const struct {
    Ints sizes, strides;
    int64_t elements;
  } cases[] = {
      {{}, {}, 1},          {{2, 3, 4}, {1, 8, 2}, 24},        {{1000, 1, 5}, {0, 77, 1}, 5},
      {{8, 3}, {1, 1}, 10}, {{4, 4, 3, 3}, {18, 2, 9, 1}, 81},  // The 3x3 patches of a 9x9 image,
                                                                // at a step of 2.
  };
  for (const auto& [sizes, strides, elements] : cases) {
    const ViewLoop loop = LoopOverView(sizes, strides, 4);
    EXPECT_EQ(loop.rank, 1);
    EXPECT_EQ(loop.bytes, elements * 4);
  }
}

TEST(LoopOverView, TakesAnyNumberOfTrivialDimensions) {
  EXPECT_EQ(LoopOverView(Ints(500, 1), Ints(500, 3), 2).bytes, 2);
}

TEST(LoopOverView, KeepsOffsetsPast32Bits) {
  const int64_t far = int64_t{1} << 40;
  const ViewLoop loop = LoopOverView(Ints{3, 2}, Ints{far, 1}, 8);
  EXPECT_EQ(loop.At(loop.bytes - 1).of[0], 2 * far * 8 + 15);
}

TEST(LoopOverPair, RisesInRowMajorOrderWhenAsked) {
  Random random(2);
  for (int trial = 0; trial < 200; ++trial) {
    const Pair pair(random);
    const PairLoop loop = pair.Loop(Order::kRowMajor);
    const Ints left = pair.left.ByteOffsets(), right = pair.right.ByteOffsets();
    int64_t previous = -1;
    for (int64_t p = 0; p < loop.bytes; ++p) {
      const Offsets<3> at = loop.At(p);
      ASSERT_GT(at.of[kRowMajor], previous) << "trial " << trial;
      previous = at.of[kRowMajor];
      ASSERT_EQ(at.of[kLeft], left.at(previous)) << "trial " << trial;
      ASSERT_EQ(at.of[kRight], right.at(previous)) << "trial " << trial;
    }
  }
}

}  // namespace
}  // namespace opvet::kernels::testing
