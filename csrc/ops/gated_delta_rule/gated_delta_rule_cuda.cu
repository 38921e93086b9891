#include "csrc/ops/common/cuda_team.cuh"
#include "csrc/ops/gated_delta_rule/kernels.h"

namespace opvet::ops {

template const char* LaunchOnCuda(const gated_delta_rule::ForwardKernel<float>&, int64_t, void*);
template const char* LaunchOnCuda(const gated_delta_rule::ForwardKernel<BFloat16>&, int64_t, void*);

template const char* LaunchOnCuda(const gated_delta_rule::BackwardKernel<float>&, int64_t, void*);
template const char* LaunchOnCuda(const gated_delta_rule::BackwardKernel<BFloat16>&, int64_t,
                                  void*);

}  // namespace opvet::ops
