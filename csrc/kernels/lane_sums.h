// The arithmetic of a fingerprint.
//
// The elements are packed end to end and cut into rows of 16 words of 32 bits, the last row padded
// with zeros. Each row r has a 32-bit key k(r), and each of the 16 lanes keeps
//
//   sum over r of k(r) * word(r, lane)   modulo 2^64.
//
// Addition commutes, so any split among threads or vector registers gives the same sums.
//
// What is always seen. Keys are odd, and no two are equal. An element has 1, 2, 4, 8 or 16 bytes,
// so it puts at most one word, or one part of a word, into a lane.
//  - One element changes: in some lane one word moves by d, with 0 < |d| < 2^32, and the sum by
//    k * d. That is not zero and is below 2^64 in size, so it is not zero modulo 2^64.
//  - Two different elements swap: take a lane where the first changes by d. If no other word of
//    that lane changes, the case above applies. If one does, the sum moves by
//    d * (k * 2^s - k' * 2^t), where s and t are the bit positions of the two in their words. The
//    bracket is not zero, as k and k' are odd and distinct, and the product is again below 2^64.
//
// Any other change is missed only if, in every lane that it touches, the keys happen to cancel it.
// They are pseudo-random: a chance of about 2^-31 for each lane that changes differently.
//
// Limits. Keys repeat after 2^31 rows, so a swap across a multiple of 128 GiB is missed. The keys
// are fixed: this finds accidents, and does not resist a change that was crafted to collide.

#pragma once

#ifndef __CUDACC_RTC__
#include <array>
#endif

#include "csrc/kernels/host_device.h"

namespace opvet::kernels {

// A row is one cache line, and one AVX-512 register.
inline constexpr int kLanes = 16;
inline constexpr int64_t kRowBytes = kLanes * sizeof(uint32_t);

#ifndef __CUDACC_RTC__
using LaneSums = std::array<uint64_t, kLanes>;
#endif

// Half a key: the shift that folds the well-mixed high bits of a product onto its low bits.
inline constexpr int kKeyShift = 16;
// Any odd multipliers keep the proof. These mix well: a prime near 2^32 over the golden ratio, and
// the two of MurmurHash3's finaliser.
inline constexpr uint32_t kKeyMultiplier1 = 0x9E3779B1;
inline constexpr uint32_t kKeyMultiplier2 = 0x85EBCA6B;
inline constexpr uint32_t kKeyMultiplier3 = 0xC2B2AE35;

// Permutes the odd 32-bit numbers: so does the product, and the fold permutes their top 31 bits.
template <typename Words>
OPVET_HOST_DEVICE void MixOdd(Words& x, uint32_t multiplier) {
  x = (x * multiplier) & UINT32_MAX;
  x = (x ^ (x >> kKeyShift)) | 1;
}

// Turns row numbers into their keys. `Words` is uint32_t, a vector of them, or an int64 tensor.
template <typename Words>
OPVET_HOST_DEVICE void RowsToKeys(Words& x) {
  x = (x + x) | 1;
  MixOdd(x, kKeyMultiplier1);
  MixOdd(x, kKeyMultiplier2);
  MixOdd(x, kKeyMultiplier3);
}

OPVET_HOST_DEVICE uint32_t RowKey(int64_t row) {
  auto key = static_cast<uint32_t>(row);
  RowsToKeys(key);
  return key;
}

}  // namespace opvet::kernels
