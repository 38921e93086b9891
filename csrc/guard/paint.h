// Fills host memory with a repeating 16-bit word, and finds where it has been overwritten.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace opvet {

// Sixteen bits hold the sign and exponent of every floating-point type, so one word means much
// the same in all of them.
using Word = uint16_t;

// From `begin` up to, but not including, `end`.
struct ByteRange {
  int64_t begin = 0;
  int64_t end = 0;

  bool operator==(const ByteRange&) const = default;
};

// The word lies at even addresses, wherever `bytes` starts.
void Paint(std::span<uint8_t> bytes, Word word);

// The least range that holds every byte that differs from what Paint leaves.
std::optional<ByteRange> FindDamage(std::span<const uint8_t> bytes, Word word);

}  // namespace opvet
