// One CPU thread's share of a fingerprint or of a comparison. Shares [begin, end) that tile the
// positions of a loop, cut anywhere, together visit each of its bytes once.

#pragma once

#include <cstddef>
#include <cstdint>

#include "csrc/kernels/byte_loop.h"
#include "csrc/kernels/lane_sums.h"
#include "csrc/kernels/row_kernels.h"

namespace opvet::kernels {

// Adds `size` adjacent bytes, the first of which has the given position, to `sums`.
void AddBytes(const RowKernel& kernel, const std::byte* bytes, int64_t position, int64_t size,
              LaneSums& sums);

// Adds a share of the view at `data` to `sums`.
void AddShare(const RowKernel& kernel, const std::byte* data, const ViewLoop& loop, int64_t begin,
              int64_t end, LaneSums& sums);

// The lowest row-major offset in a share at which the two views differ, or kNoDifference.
int64_t CompareShare(const std::byte* left, const std::byte* right, const PairLoop& loop,
                     int64_t begin, int64_t end);

}  // namespace opvet::kernels
