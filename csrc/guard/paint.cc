#include "csrc/guard/paint.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace opvet {
namespace {

uint8_t ByteAt(const uint8_t* address, Word word) {
  return std::bit_cast<std::array<uint8_t, 2>>(word)[std::bit_cast<uintptr_t>(address) % 2];
}

}  // namespace

void Paint(std::span<uint8_t> bytes, Word word) {
  uint8_t* const data = bytes.data();
  if (bytes.empty()) return;
  if (word >> 8 == (word & 0xff)) {
    std::memset(data, word & 0xff, bytes.size());
    return;
  }
  size_t done = std::min(bytes.size(), sizeof(Word));
  for (size_t i = 0; i < done; ++i) data[i] = ByteAt(data + i, word);
  for (; done < bytes.size(); done *= 2) {
    std::memcpy(data + done, data, std::min(done, bytes.size() - done));
  }
}

std::optional<ByteRange> FindDamage(std::span<const uint8_t> bytes, Word word) {
  const auto intact = [&](size_t i) { return bytes[i] == ByteAt(&bytes[i], word); };
  // Memory that equals itself one word on is a repetition of its first word.
  if (bytes.size() > sizeof(Word) && intact(0) && intact(1) &&
      std::memcmp(bytes.data(), bytes.data() + sizeof(Word), bytes.size() - sizeof(Word)) == 0) {
    return std::nullopt;
  }
  size_t begin = 0;
  size_t end = bytes.size();
  while (begin < end && intact(begin)) ++begin;
  while (begin < end && intact(end - 1)) --end;
  if (begin == end) return std::nullopt;
  return ByteRange{static_cast<int64_t>(begin), static_cast<int64_t>(end)};
}

}  // namespace opvet
