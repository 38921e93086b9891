// Launchers of the CUDA kernels, defined when OPVET_WITH_CUDA is. Each queues its work on `stream`,
// a cudaStream_t of the current device, and returns without waiting; each may be captured in a
// graph. Pointers are to device memory. A failed launch throws std::runtime_error.

#pragma once

#include <cstddef>
#include <cstdint>

#include "csrc/kernels/byte_loop.h"

namespace opvet::kernels {

// Writes the kLanes sums of the view at `data`.
void LaunchSums(const std::byte* data, const ViewLoop& loop, int64_t* sums, void* stream);

// Adds 1 to `*count` if two sets of sums differ.
void LaunchCountIfDifferent(const int64_t* left, const int64_t* right, int32_t* count,
                            void* stream);

// Lowers `*offset` to the lowest row-major offset at which the two views differ, if they do.
void LaunchCompare(const std::byte* left, const std::byte* right, const PairLoop& loop,
                   int64_t* offset, void* stream);

}  // namespace opvet::kernels
