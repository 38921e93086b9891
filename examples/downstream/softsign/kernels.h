// softsign(x) = x / (1 + |x|). The CPU and the GPU share the arithmetic, and nvcc sees no torch.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__
#else
#define HOST_DEVICE
#endif

namespace downstream {

struct Forward {
  const float* x;
  float* y;

  HOST_DEVICE void operator()(int64_t i) const { y[i] = x[i] / (1 + fabsf(x[i])); }
};

struct Backward {
  const float* grad_y;
  const float* x;
  float* grad_x;

  HOST_DEVICE void operator()(int64_t i) const {
    const float denominator = 1 + fabsf(x[i]);
    grad_x[i] = grad_y[i] / denominator / denominator;
  }
};

// Runs kernel(i) for each i below count. Returns CUDA's error message, or null.
template <typename Kernel>
const char* LaunchOnCuda(Kernel kernel, int64_t count, void* stream);

}  // namespace downstream
