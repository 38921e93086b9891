#include "csrc/kernels/lane_sums.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "csrc/kernels/host_scan.h"
#include "tests/csrc/kernels/views.h"

namespace opvet::kernels::testing {
namespace {

std::vector<uint32_t> Keys(int64_t first_row, int64_t count) {
  std::vector<uint32_t> keys;
  for (int64_t r = 0; r < count; ++r) keys.push_back(RowKey(first_row + r));
  return keys;
}

LaneSums SumsOf(const std::vector<std::byte>& bytes) {
  LaneSums sums = {};
  AddBytes(RowKernels().front(), bytes.data(), 0, std::ssize(bytes), sums);
  return sums;
}

// What the proof rests on. Among this many random keys some 250 pairs would be equal.
TEST(RowKey, IsOddAndDistinct) {
  std::vector<uint32_t> keys = Keys(0, 1 << 19);
  for (const uint32_t key : Keys((int64_t{1} << 31) - (1 << 19), 1 << 19)) keys.push_back(key);
  EXPECT_TRUE(std::ranges::all_of(keys, [](uint32_t key) { return key % 2 == 1; }));
  std::ranges::sort(keys);
  EXPECT_EQ(std::ranges::adjacent_find(keys), keys.end());
}

// A change of +1, -2, +1 or of +1, -1, -1, +1 down one lane is missed when the keys cancel, as keys
// linear in the row always do. Random keys cancel even their low 20 bits once in 2^19 tries.
TEST(RowKey, CancelsSmallPatternsNoMoreOftenThanChance) {
  constexpr int64_t kStarts = 1 << 15, kSteps = 512;
  constexpr uint32_t kLowBits = (1 << 20) - 1;
  const std::vector<uint32_t> k = Keys(0, kStarts + 3 * kSteps);
  int64_t cancelled = 0, low_bits_cancelled = 0;
  for (int64_t step = 1; step <= kSteps; ++step) {
    for (int64_t r = 0; r < kStarts; ++r) {
      const uint32_t a = k[r], b = k[r + step], c = k[r + 2 * step], d = k[r + 3 * step];
      for (const uint32_t sum : {a - 2 * b + c, a - b - c + d}) {
        cancelled += sum == 0;
        low_bits_cancelled += (sum & kLowBits) == 0;
      }
    }
  }
  const double by_chance = 2.0 * kStarts * kSteps / (1 << 19);
  EXPECT_EQ(cancelled, 0);
  EXPECT_LT(low_bits_cancelled, 1.5 * by_chance);  // Four standard deviations.
}

TEST(LaneSums, SeeEveryValueOfEveryByte) {
  std::vector<std::byte> bytes(2 * kRowBytes + 3);
  const LaneSums before = SumsOf(bytes);
  for (std::byte& byte : bytes) {
    for (int value = 1; value < 256; ++value) {
      byte = static_cast<std::byte>(value);
      ASSERT_NE(SumsOf(bytes), before);
    }
    byte = {};
  }
}

// Elements that differ only in their top bit are the ones that a sum modulo the word size loses.
TEST(LaneSums, SeeEverySwapAndEveryPairOfTopBits) {
  for (const int64_t size : {1, 2, 4, 8, 16}) {
    std::vector<std::byte> bytes(5 * kRowBytes);
    std::vector<LaneSums> seen = {SumsOf(bytes)};
    for (int64_t i = size - 1; i < std::ssize(bytes); i += size) {
      bytes[i] = std::byte{0x80};
      seen.push_back(SumsOf(bytes));
      for (int64_t j = size - 1; j < i; j += size) {
        bytes[j] = std::byte{0x80};
        seen.push_back(SumsOf(bytes));
        bytes[j] = {};
      }
      bytes[i] = {};
    }
    std::ranges::sort(seen);
    EXPECT_EQ(std::ranges::adjacent_find(seen), seen.end()) << size << "-byte elements";
  }
}

}  // namespace
}  // namespace opvet::kernels::testing
