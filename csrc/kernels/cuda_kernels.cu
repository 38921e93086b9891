#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "csrc/kernels/cuda_kernels.h"
#include "csrc/kernels/thread_scan.h"

namespace opvet::kernels {
namespace {

constexpr int kWarpThreads = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFF;
// Few, large blocks, because each ends with atomics on the same cache line. Two of them leave a
// thread 64 registers.
constexpr int kBlockThreads = 512;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr int kBlockWarps = kBlockThreads / kWarpThreads;
static_assert(kWarpThreads % kChunksPerRow == 0);

// The types for which CUDA defines its 64-bit shuffles and atomics.
using Unsigned64 = unsigned long long;
using Signed64 = long long;

void Check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("opvet could not launch a CUDA kernel: ") +
                           cudaGetErrorString(status));
}

// Enough blocks for kChunksInFlight chunks a thread, and no more than can run at once.
int BlocksFor(int64_t bytes) {
  int device = 0, multiprocessors = 0;
  Check(cudaGetDevice(&device));
  Check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device));
  const int64_t wanted = 1 + (bytes - 1) / (kBlockThreads * kChunksInFlight * kChunkBytes);
  return static_cast<int>(std::min<int64_t>(wanted, multiprocessors * kBlocksPerMultiprocessor));
}

__device__ int64_t GridThread() { return int64_t{blockIdx.x} * kBlockThreads + threadIdx.x; }
__device__ int64_t GridThreads() { return int64_t{gridDim.x} * kBlockThreads; }

// `sums` starts at zero, unless there is a single block.
template <int kUnit, bool kDense>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    SumsKernel(const std::byte* data, const __grid_constant__ ViewLoop loop, Unsigned64* sums) {
  __shared__ Unsigned64 warp_sums[kBlockWarps][kLanes];
  const ChunkSums mine = ThreadSums<kUnit, kDense>(data, loop, GridThread(), GridThreads());
#pragma unroll
  for (int w = 0; w < kChunkLanes; ++w) {
    // Threads that are a multiple of kChunksPerRow apart hold the same lanes.
    Unsigned64 sum = mine.lanes[w];
    for (int apart = kChunksPerRow; apart < kWarpThreads; apart *= 2) {
      sum += __shfl_xor_sync(kWholeWarp, sum, apart);
    }
    if (threadIdx.x % kWarpThreads < kChunksPerRow) {
      warp_sums[threadIdx.x / kWarpThreads][FirstLane(threadIdx.x) + w] = sum;
    }
  }
  __syncthreads();
  if (threadIdx.x >= kLanes) return;
  Unsigned64 sum = 0;
  for (int warp = 0; warp < kBlockWarps; ++warp) sum += warp_sums[warp][threadIdx.x];
  if (gridDim.x == 1) {
    sums[threadIdx.x] = sum;
  } else {
    atomicAdd(sums + threadIdx.x, sum);
  }
}

// Runs as one warp.
__global__ void CountKernel(const int64_t* left, const int64_t* right, int32_t* count) {
  const bool differs = threadIdx.x < kLanes && left[threadIdx.x] != right[threadIdx.x];
  if (__any_sync(kWholeWarp, differs) && threadIdx.x == 0) atomicAdd(count, 1);
}

template <int kUnit>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor)
    CompareKernel(const std::byte* left, const std::byte* right,
                  const __grid_constant__ PairLoop loop, Signed64* offset) {
  Signed64 best = ThreadCompare<kUnit>(left, right, loop, GridThread(), GridThreads());
  for (int apart = 1; apart < kWarpThreads; apart *= 2) {
    best = min(best, __shfl_xor_sync(kWholeWarp, best, apart));
  }
  if (threadIdx.x % kWarpThreads == 0 && best != kNoDifference) atomicMin(offset, best);
}

}  // namespace

void LaunchSums(const std::byte* data, const ViewLoop& loop, int64_t* sums, void* stream) {
  const auto queue = static_cast<cudaStream_t>(stream);
  const int blocks = BlocksFor(loop.bytes);
  if (blocks > 1) Check(cudaMemsetAsync(sums, 0, sizeof(LaneSums), queue));
  WithUnit(loop, {data}, [&](auto unit) {
    constexpr int kUnit = decltype(unit)::value;
    const auto kernel = loop.rank == 1 ? SumsKernel<kUnit, true> : SumsKernel<kUnit, false>;
    kernel<<<blocks, kBlockThreads, 0, queue>>>(data, loop, reinterpret_cast<Unsigned64*>(sums));
  });
  Check(cudaGetLastError());
}

void LaunchCountIfDifferent(const int64_t* left, const int64_t* right, int32_t* count,
                            void* stream) {
  CountKernel<<<1, kWarpThreads, 0, static_cast<cudaStream_t>(stream)>>>(left, right, count);
  Check(cudaGetLastError());
}

void LaunchCompare(const std::byte* left, const std::byte* right, const PairLoop& loop,
                   int64_t* offset, void* stream) {
  const auto queue = static_cast<cudaStream_t>(stream);
  const int blocks = BlocksFor(loop.bytes);
  WithUnit(loop, {left, right}, [&](auto unit) {
    CompareKernel<decltype(unit)::value><<<blocks, kBlockThreads, 0, queue>>>(
        left, right, loop, reinterpret_cast<Signed64*>(offset));
  });
  Check(cudaGetLastError());
}

}  // namespace opvet::kernels
