#include "csrc/guard/paint.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

namespace opvet {
namespace {

TEST(Paint, PutsTheWordAtEvenAddressesAndNowhereElse) {
  std::vector<Word> words(8, 0);
  const std::span bytes(reinterpret_cast<uint8_t*>(words.data()), 2 * words.size());
  Paint(bytes.subspan(3, 10), 0x1234);
  EXPECT_EQ(words, (std::vector<Word>{0, 0x1200, 0x1234, 0x1234, 0x1234, 0x1234, 0x0034, 0}));
}

TEST(FindDamage, BracketsAnyTwoChangedBytes) {
  std::mt19937 random(0);
  std::vector<uint8_t> memory(200);
  for (int round = 0; round < 2000; ++round) {
    const auto bytes = std::span(memory).subspan(random() % 8, 1 + random() % 150);
    const Word word = round % 2 ? random() : 0xffff;
    Paint(bytes, word);
    ASSERT_EQ(FindDamage(bytes, word), std::nullopt);
    const int64_t a = random() % bytes.size();
    const int64_t b = random() % bytes.size();
    bytes[a] ^= 1;
    bytes[b] ^= 2;
    ASSERT_EQ(FindDamage(bytes, word), (ByteRange{std::min(a, b), std::max(a, b) + 1}));
  }
}

TEST(FindDamage, IsNotFooledByAnotherRepeatingWord) {
  std::vector<uint8_t> memory(64);
  Paint(memory, 0x0102);
  EXPECT_EQ(FindDamage(memory, 0x0304), (ByteRange{0, 64}));
  EXPECT_EQ(FindDamage({}, 0x0304), std::nullopt);
}

}  // namespace
}  // namespace opvet
