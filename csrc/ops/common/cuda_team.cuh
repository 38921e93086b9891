// The team of team.h on a GPU: one block.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>

#include "csrc/ops/common/team.h"

namespace opvet::ops {

class CudaTeam {
 public:
  // Eight blocks of this size fill a multiprocessor of sm_80, sm_90 or sm_100.
  static constexpr int kThreads = 256;

  template <typename Body>
  __device__ void ForEach(int64_t n, Body body) const {
    for (int64_t i = threadIdx.x; i < n; i += kThreads) body(i);
    __syncthreads();
  }

  template <typename OfRow, typename Body>
  __device__ void ForEach(int64_t rows, int64_t columns, OfRow of_row, Body body) const {
    for (int64_t i = Warp(); i < rows; i += kWarps) {
      const float value = of_row(i);
      for (int64_t j = Lane(); j < columns; j += kLanes) body(i, j, value);
    }
    __syncthreads();
  }

  template <typename Term>
  __device__ float Sum(int64_t n, Term term) const {
    __shared__ float warp_sums[kWarps];
    float sum = 0;
    for (int64_t i = threadIdx.x; i < n; i += kThreads) sum += term(i);
    sum = SumOverWarp(sum);
    if (Lane() == 0) warp_sums[Warp()] = sum;
    __syncthreads();
    float total = 0;
    for (int warp = 0; warp < kWarps; ++warp) total += warp_sums[warp];
    __syncthreads();  // Or the next call could overwrite warp_sums under a slow reader.
    return total;
  }

  template <typename Term, typename Emit>
  __device__ void RowSums(int64_t rows, int64_t columns, Term term, Emit emit) const {
    for (int64_t i = Warp(); i < rows; i += kWarps) {
      float sum = 0;
      for (int64_t j = Lane(); j < columns; j += kLanes) sum += term(i, j);
      sum = SumOverWarp(sum);
      if (Lane() == 0) emit(i, sum);
    }
    __syncthreads();
  }

  template <typename Term, typename Emit>
  __device__ void ColumnSums(int64_t rows, int64_t columns, Term term, Emit emit) const {
    for (int64_t j = threadIdx.x; j < columns; j += kThreads) {
      float sum = 0;
      for (int64_t i = 0; i < rows; ++i) sum += term(i, j);
      emit(j, sum);
    }
    __syncthreads();
  }

 private:
  static constexpr int kLanes = 32;  // The size of a warp.
  static constexpr int kWarps = kThreads / kLanes;
  static constexpr unsigned kAllLanes = 0xffffffff;

  __device__ static int Lane() { return threadIdx.x % kLanes; }
  __device__ static int Warp() { return threadIdx.x / kLanes; }

  // All lanes of the warp must call it.
  __device__ static float SumOverWarp(float value) {
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(kAllLanes, value, distance);
    }
    return value;
  }
};

// The launch bound has the compiler keep registers within what a block may use.
template <typename Kernel>
__global__ void __launch_bounds__(CudaTeam::kThreads) RunItems(Kernel kernel, int64_t count) {
  for (int64_t item = blockIdx.x; item < count; item += gridDim.x) kernel.Run(CudaTeam(), item);
}

template <typename Kernel>
const char* LaunchOnCuda(const Kernel& kernel, int64_t count, void* stream) {
  constexpr int64_t kMaxBlocks = INT32_MAX;  // CUDA's limit on gridDim.x.
  if (count == 0) return nullptr;            // An empty grid is a launch error.
  const auto blocks = static_cast<unsigned>(std::min(count, kMaxBlocks));
  RunItems<<<blocks, CudaTeam::kThreads, 0, static_cast<cudaStream_t>(stream)>>>(kernel, count);
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace opvet::ops
