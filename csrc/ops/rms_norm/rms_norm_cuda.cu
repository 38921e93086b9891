#include "csrc/ops/common/cuda_team.cuh"
#include "csrc/ops/rms_norm/kernels.h"

namespace opvet::ops {

template const char* LaunchOnCuda(const rms_norm::ForwardKernel<float>&, int64_t, void*);
template const char* LaunchOnCuda(const rms_norm::ForwardKernel<Half>&, int64_t, void*);
template const char* LaunchOnCuda(const rms_norm::ForwardKernel<BFloat16>&, int64_t, void*);

template const char* LaunchOnCuda(const rms_norm::BackwardKernel<float>&, int64_t, void*);
template const char* LaunchOnCuda(const rms_norm::BackwardKernel<Half>&, int64_t, void*);
template const char* LaunchOnCuda(const rms_norm::BackwardKernel<BFloat16>&, int64_t, void*);

template const char* LaunchOnCuda(const rms_norm::FusedAddKernel<float>&, int64_t, void*);
template const char* LaunchOnCuda(const rms_norm::FusedAddKernel<Half>&, int64_t, void*);
template const char* LaunchOnCuda(const rms_norm::FusedAddKernel<BFloat16>&, int64_t, void*);

}  // namespace opvet::ops
