// RMS norm over contiguous rows, for the CPU and CUDA alike. team.h explains `team`.
#pragma once

#include <cmath>
#include <cstdint>

#include "csrc/ops/common/floats.h"
#include "csrc/ops/common/team.h"

namespace opvet::ops::rms_norm {

struct Norm {
  const float* weight;  // [width]
  int64_t width;
  float eps;

  template <typename Team, typename T>
  OPVET_DEVICE float InverseRms(Team team, const T* x) const {
    const float squares = team.Sum(width, [=](int64_t i) { return x[i] * x[i]; });
    return 1 / sqrtf(squares / width + eps);
  }

  template <typename Team, typename T>
  OPVET_DEVICE void Apply(Team team, const T* x, T* y) const {
    const float inverse_rms = InverseRms(team, x);
    team.ForEach(width, [=, w = weight](int64_t i) { y[i] = x[i] * inverse_rms * w[i]; });
  }
};

// An item is a row.
template <typename T>
struct ForwardKernel {
  Norm norm;
  const T* x;
  T* y;

  template <typename Team>
  OPVET_DEVICE void Run(Team team, int64_t row) const {
    norm.Apply(team, x + row * norm.width, y + row * norm.width);
  }
};

// An item is a row. The sum is rounded to T before the norm reads it, so the results have the bits
// of an add followed by ForwardKernel.
template <typename T>
struct FusedAddKernel {
  Norm norm;
  T* x;
  T* residual;

  template <typename Team>
  OPVET_DEVICE void Run(Team team, int64_t row) const {
    T* x_row = x + row * norm.width;
    T* sum = residual + row * norm.width;
    team.ForEach(norm.width, [=](int64_t i) { sum[i] = sum[i] + x_row[i]; });
    norm.Apply(team, sum, x_row);
  }
};

// Each group of rows adds up its own share of the weight's gradient, which needs no atomics. At 16
// rows the shares take an eighth of the memory of a 16-bit x.
inline constexpr int64_t kRowsPerGroup = 16;

// An item is a group of rows. With r the inverse RMS and n = r x, so that y = n w:
//   dx = r (dy w - n mean(dy w n))
//   dw = the sum over rows of dy n
template <typename T>
struct BackwardKernel {
  Norm norm;
  int64_t rows;
  const T* grad_y;
  const T* x;
  T* grad_x;
  float* grad_weight_shares;  // [groups, width], uninitialised

  template <typename Team>
  OPVET_DEVICE void Run(Team team, int64_t group) const {
    const int64_t width = norm.width;
    const float* w = norm.weight;
    float* dw = grad_weight_shares + group * width;
    team.ForEach(width, [=](int64_t i) { dw[i] = 0; });

    const int64_t first = group * kRowsPerGroup;
    for (int64_t row = first; row < first + kRowsPerGroup && row < rows; ++row) {
      const T* x_row = x + row * width;
      const T* dy = grad_y + row * width;
      T* dx = grad_x + row * width;
      const float r = norm.InverseRms(team, x_row);
      const float mean =
          team.Sum(width, [=](int64_t i) { return dy[i] * w[i] * (r * x_row[i]); }) / width;
      team.ForEach(width, [=](int64_t i) {
        const float n = r * x_row[i];
        dx[i] = r * (dy[i] * w[i] - n * mean);
        dw[i] += dy[i] * n;
      });
    }
  }
};

}  // namespace opvet::ops::rms_norm
