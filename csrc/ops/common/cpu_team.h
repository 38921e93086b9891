// The team of team.h on the CPU: one thread, with loops shaped for the vectoriser.
#pragma once

#include <cstdint>

namespace opvet::ops {

class CpuTeam {
 public:
  static void ForEach(int64_t n, auto body) {
#pragma omp simd
    for (int64_t i = 0; i < n; ++i) body(i);
  }

  static void ForEach(int64_t rows, int64_t columns, auto of_row, auto body) {
    for (int64_t i = 0; i < rows; ++i) {
      const float value = of_row(i);
      int64_t j = 0;
      for (; j + kBlock <= columns; j += kBlock) {
        ForBlock([=](int64_t lane) { body(i, j + lane, value); });
      }
      ForEach(columns - j, [=](int64_t rest) { body(i, j + rest, value); });
    }
  }

  static float Sum(int64_t n, auto term) {
    float sums[kBlock];
    Clear(sums);
    int64_t i = 0;
    for (; i + kBlock <= n; i += kBlock) {
      ForBlock([&](int64_t lane) { sums[lane] += term(i + lane); });
    }
    float total = SumOfBlock(sums);
    for (; i < n; ++i) total += term(i);
    return total;
  }

  static void RowSums(int64_t rows, int64_t columns, auto term, auto emit) {
    for (int64_t i = 0; i < rows; ++i) emit(i, Sum(columns, [=](int64_t j) { return term(i, j); }));
  }

  static void ColumnSums(int64_t rows, int64_t columns, auto term, auto emit) {
    int64_t j = 0;
    for (; j + kBlock <= columns; j += kBlock) {
      float sums[kBlock];
      Clear(sums);
      for (int64_t i = 0; i < rows; ++i) {
        ForBlock([&](int64_t lane) { sums[lane] += term(i, j + lane); });
      }
      ForEach(kBlock, [&](int64_t lane) { emit(j + lane, sums[lane]); });
    }
    for (; j < columns; ++j) emit(j, Sum(rows, [=](int64_t i) { return term(i, j); }));
  }

 private:
  static constexpr int kVector = 8;           // Floats in an AVX2 register.
  static constexpr int kBlock = 4 * kVector;  // Four sums in flight hide the latency of an add.

  // Spelt as whole vectors, because -O2 would not unroll it, and sums would then stay in memory.
  static void ForBlock(auto body) {
#pragma GCC unroll 4
    for (int64_t first = 0; first < kBlock; first += kVector) {
      ForEach(kVector, [=](int64_t lane) { body(first + lane); });
    }
  }

  // Not `= {}`, whose narrower stores would stall the first load of each vector.
  static void Clear(float* block) {
    ForBlock([=](int64_t lane) { block[lane] = 0; });
  }

  static float SumOfBlock(const float* block) {
    const auto sum_of_four = [](const float* x, int64_t stride) {
      return (x[0] + x[stride]) + (x[2 * stride] + x[3 * stride]);
    };
    float vector[kVector];
    ForEach(kVector, [&](int64_t lane) { vector[lane] = sum_of_four(block + lane, kVector); });
    return sum_of_four(vector, 1) + sum_of_four(vector + 4, 1);
  }
};

// `flatten` inlines the whole kernel here, so that each caller compiles it for its own target.
[[gnu::flatten]] void RunItems(const auto& kernel, int64_t begin, int64_t end) {
  for (int64_t item = begin; item < end; ++item) kernel.Run(CpuTeam(), item);
}

#ifdef __x86_64__
[[gnu::flatten, gnu::target("avx2,fma")]] void RunItemsWithAvx2(const auto& kernel, int64_t begin,
                                                                int64_t end) {
  RunItems(kernel, begin, end);
}
#endif

// Runs items [begin, end) on this thread, with the best instructions that the CPU has.
void RunOnCpu(const auto& kernel, int64_t begin, int64_t end) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return RunItemsWithAvx2(kernel, begin, end);
  }
#endif
  RunItems(kernel, begin, end);
}

}  // namespace opvet::ops
