// The team of team.h on the CPU: one thread, with loops shaped for the vectoriser.
#pragma once

#include <cstdint>

namespace opvet::ops {

class CpuTeam {
 public:
  void ForEach(int64_t n, auto body) const {
#pragma omp simd
    for (int64_t i = 0; i < n; ++i) body(i);
  }

  void ForEach(int64_t rows, int64_t columns, auto body) const {
    for (int64_t i = 0; i < rows; ++i) ForEach(columns, [=](int64_t j) { body(i, j); });
  }

  float Sum(int64_t n, auto term) const {
    float sums[kLanes] = {};
    int64_t i = 0;
    for (; i + kLanes <= n; i += kLanes) {
#pragma GCC unroll kLanes
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] += term(i + lane);
    }
    float total = 0;
    for (; i < n; ++i) total += term(i);
#pragma GCC unroll kLanes
    for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
    return total;
  }

  void RowSums(int64_t rows, int64_t columns, auto term, auto emit) const {
    for (int64_t i = 0; i < rows; ++i) emit(i, Sum(columns, [=](int64_t j) { return term(i, j); }));
  }

  void ColumnSums(int64_t rows, int64_t columns, auto term, auto emit) const {
    int64_t j = 0;
    for (; j + kLanes <= columns; j += kLanes) SumColumnsFrom<kLanes>(j, rows, term, emit);
    for (; j < columns; ++j) SumColumnsFrom<1>(j, rows, term, emit);
  }

 private:
  // Independent sums that advance together. Four 128-bit registers hide the latency of an add.
  static constexpr int kLanes = 16;

  template <int kWidth>
  static void SumColumnsFrom(int64_t first, int64_t rows, auto term, auto emit) {
    float sums[kWidth] = {};
    for (int64_t i = 0; i < rows; ++i) {
#pragma GCC unroll kLanes
      for (int lane = 0; lane < kWidth; ++lane) sums[lane] += term(i, first + lane);
    }
    for (int lane = 0; lane < kWidth; ++lane) emit(first + lane, sums[lane]);
  }
};

}  // namespace opvet::ops
