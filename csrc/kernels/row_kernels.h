// The inner loop of the CPU fingerprint, once for each instruction set.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "csrc/kernels/lane_sums.h"

namespace opvet::kernels {

struct RowKernel {
  const char* name;
  // Adds `count` whole rows, numbered from `first_row`, to `sums`. `rows` may have any alignment.
  void (*add)(const std::byte* rows, int64_t first_row, int64_t count, LaneSums& sums);
};

// The kernels that this processor can run, fastest first. All give the same sums.
std::span<const RowKernel> RowKernels();

}  // namespace opvet::kernels
