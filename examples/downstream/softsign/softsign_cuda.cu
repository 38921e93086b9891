#include "softsign/kernels.h"

namespace downstream {

template <typename Kernel>
__global__ void ForEach(Kernel kernel, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) kernel(i);
}

template <typename Kernel>
const char* LaunchOnCuda(Kernel kernel, int64_t count, void* stream) {
  constexpr int kThreads = 256;
  if (count == 0) return nullptr;  // CUDA refuses an empty grid.
  const auto blocks = static_cast<unsigned>((count + kThreads - 1) / kThreads);
  ForEach<<<blocks, kThreads, 0, static_cast<cudaStream_t>(stream)>>>(kernel, count);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

template const char* LaunchOnCuda(Forward, int64_t, void*);
template const char* LaunchOnCuda(Backward, int64_t, void*);

}  // namespace downstream
