#include "csrc/kernels/row_kernels.h"

#include <algorithm>
#include <cstring>

#ifdef __x86_64__
// GCC 12 warns about the deliberately undefined values inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace opvet::kernels {
namespace {

// A key is a long chain of dependent steps. Made for a whole batch of rows beforehand, the chains
// overlap, and do not hold up the loads. 256 keys take 1 KiB of stack.
constexpr int64_t kBatchRows = 256;
constexpr int64_t kVectorKeys = 16;
using KeyVector = uint32_t __attribute__((vector_size(kVectorKeys * sizeof(uint32_t))));

// Always inlined, so that it is compiled for the instruction set of its caller.
inline __attribute__((always_inline)) void MakeKeys(int64_t first_row, int64_t count,
                                                    uint32_t (&keys)[kBatchRows]) {
  for (int64_t r = 0; r < count; r += kVectorKeys) {
    KeyVector next = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    next += static_cast<uint32_t>(first_row + r);
    RowsToKeys(next);
    std::memcpy(keys + r, &next, sizeof(next));
  }
}

// Unrolled groups of four lanes, each left as a loop to vectorise: from this shape GCC makes NEON's
// widening multiply-add, with the sums in registers.
void AddPortable(const std::byte* rows, int64_t first_row, int64_t count, LaneSums& sums) {
  LaneSums local = sums;  // `sums` could alias `rows`, which would keep it out of registers.
  for (int64_t done = 0; done < count; done += kBatchRows) {
    const int64_t batch = std::min(kBatchRows, count - done);
    alignas(KeyVector) uint32_t keys[kBatchRows];
    MakeKeys(first_row + done, batch, keys);
    for (int64_t r = 0; r < batch; ++r, rows += kRowBytes) {
      const uint32_t key = keys[r];
#pragma GCC unroll 4
      for (int group = 0; group < kLanes; group += 4) {
#pragma GCC unroll 1
        for (int i = 0; i < 4; ++i) {
          uint32_t word;
          std::memcpy(&word, rows + (group + i) * sizeof(word), sizeof(word));
          local[group + i] += uint64_t{key} * word;
        }
      }
    }
  }
  sums = local;
}

#ifdef __x86_64__

// The widening multiply of x86 reads the even words of a register. So even and odd lanes are summed
// apart, and interleaved at the end.
constexpr _MM_PERM_ENUM kOddWords = _MM_PERM_DDBB;

__attribute__((target("avx2"))) void AddAvx2(const std::byte* rows, int64_t first_row,
                                             int64_t count, LaneSums& sums) {
  __m256i even[2] = {}, odd[2] = {};
  for (int64_t done = 0; done < count; done += kBatchRows) {
    const int64_t batch = std::min(kBatchRows, count - done);
    alignas(KeyVector) uint32_t keys[kBatchRows];
    MakeKeys(first_row + done, batch, keys);
#pragma GCC unroll 4
    for (int64_t r = 0; r < batch; ++r, rows += kRowBytes) {
      const __m256i key = _mm256_set1_epi32(keys[r]);
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(rows) + half);
        asm("" : "+x"(words));  // As in AddRow512.
        even[half] = _mm256_add_epi64(even[half], _mm256_mul_epu32(words, key));
        odd[half] = _mm256_add_epi64(odd[half],
                                     _mm256_mul_epu32(_mm256_shuffle_epi32(words, kOddWords), key));
      }
    }
  }
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    const __m256i low = _mm256_unpacklo_epi64(even[half], odd[half]);   // Lanes 0, 1, 4, 5.
    const __m256i high = _mm256_unpackhi_epi64(even[half], odd[half]);  // Lanes 2, 3, 6, 7.
    __m256i* out = reinterpret_cast<__m256i*>(sums.data()) + 2 * half;
    const __m256i first = _mm256_permute2x128_si256(low, high, 0x20);
    const __m256i second = _mm256_permute2x128_si256(low, high, 0x31);
    _mm256_storeu_si256(out, _mm256_add_epi64(_mm256_loadu_si256(out), first));
    _mm256_storeu_si256(out + 1, _mm256_add_epi64(_mm256_loadu_si256(out + 1), second));
  }
}

// Past the size of a second-level cache it pays to ask for memory a page ahead. Below it, the extra
// instruction only costs.
constexpr int64_t kPrefetchFromRows = (1 << 20) / kRowBytes;
constexpr int64_t kPrefetchBytes = 4096;
// Independent sums, as a vector addition takes two cycles on Zen 5.
constexpr int kChains = 4;

struct Sums512 {
  __m512i even, odd;
};

inline __attribute__((target("avx512f"), always_inline)) void AddRow512(const std::byte* row,
                                                                        uint32_t row_key,
                                                                        Sums512& sums) {
  const __m512i key = _mm512_set1_epi32(row_key);
  __m512i words = _mm512_loadu_si512(row);
  asm("" : "+v"(words));  // Or GCC loads it once for each use, and loads are the bottleneck.
  sums.even = _mm512_add_epi64(sums.even, _mm512_mul_epu32(words, key));
  sums.odd =
      _mm512_add_epi64(sums.odd, _mm512_mul_epu32(_mm512_shuffle_epi32(words, kOddWords), key));
}

__attribute__((target("avx512f"))) void AddAvx512(const std::byte* rows, int64_t first_row,
                                                  int64_t count, LaneSums& sums) {
  Sums512 chains[kChains] = {};
  for (int64_t done = 0; done < count; done += kBatchRows) {
    const int64_t batch = std::min(kBatchRows, count - done);
    alignas(KeyVector) uint32_t keys[kBatchRows];
    MakeKeys(first_row + done, batch, keys);
    int64_t r = 0;
    for (; r + kChains <= batch; r += kChains) {
      if (count > kPrefetchFromRows) {
#pragma GCC unroll kChains
        for (int c = 0; c < kChains; ++c) __builtin_prefetch(rows + c * kRowBytes + kPrefetchBytes);
      }
#pragma GCC unroll kChains
      for (int c = 0; c < kChains; ++c, rows += kRowBytes) AddRow512(rows, keys[r + c], chains[c]);
    }
    for (; r < batch; ++r, rows += kRowBytes) AddRow512(rows, keys[r], chains[0]);
  }
  __m512i even = {}, odd = {};
#pragma GCC unroll kChains
  for (int c = 0; c < kChains; ++c) {
    even = _mm512_add_epi64(even, chains[c].even);
    odd = _mm512_add_epi64(odd, chains[c].odd);
  }
  const __m512i first =
      _mm512_permutex2var_epi64(even, _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11), odd);
  const __m512i second =
      _mm512_permutex2var_epi64(even, _mm512_setr_epi64(4, 12, 5, 13, 6, 14, 7, 15), odd);
  __m512i* out = reinterpret_cast<__m512i*>(sums.data());
  _mm512_storeu_si512(out, _mm512_add_epi64(_mm512_loadu_si512(out), first));
  _mm512_storeu_si512(out + 1, _mm512_add_epi64(_mm512_loadu_si512(out + 1), second));
}

#endif  // __x86_64__

constexpr RowKernel kKernels[] = {
#ifdef __x86_64__
    {"avx512", AddAvx512},
    {"avx2", AddAvx2},
#endif
    {"portable", AddPortable},
};

}  // namespace

std::span<const RowKernel> RowKernels() {
  const std::span<const RowKernel> all = kKernels;
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2")) return all.subspan(2);
  if (!__builtin_cpu_supports("avx512f")) return all.subspan(1);
#endif
  return all;
}

}  // namespace opvet::kernels
