// From tensors to a running kernel of team.h.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <cstdint>

#include "csrc/ops/common/cpu_team.h"
#include "csrc/ops/common/team.h"

namespace opvet::ops {

// `tensor` itself, not a copy, if it is contiguous float32 already.
inline at::Tensor ContiguousFloat(const at::Tensor& tensor) {
  return tensor.to(at::kFloat).contiguous();
}

template <typename T>
const T* In(const at::Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(tensor.is_contiguous() && tensor.element_size() == sizeof(T));
  return static_cast<const T*>(tensor.const_data_ptr());
}

template <typename T>
T* Out(const at::Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(tensor.is_contiguous() && tensor.element_size() == sizeof(T));
  return static_cast<T*>(tensor.mutable_data_ptr());
}

// Runs items [0, count) on torch's threads, or on the current stream of a CUDA device.
// `item_size` is roughly the number of elements that an item visits.
template <typename Kernel>
void Launch(const Kernel& kernel, at::Device device, int64_t count, int64_t item_size) {
  if (device.is_cpu()) {
    constexpr int64_t kElementsPerThread = 32768;  // ATen's own grain size.
    const int64_t grain = kElementsPerThread / std::max<int64_t>(item_size, 1);
    at::parallel_for(0, count, grain,
                     [&](int64_t begin, int64_t end) { RunOnCpu(kernel, begin, end); });
    return;
  }
#ifdef OPVET_WITH_CUDA
  // These two need only libc10, so one library loads beside a CPU or a CUDA build of torch.
  const c10::DeviceGuard guard(device);
  const c10::Stream stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  const char* error = LaunchOnCuda(kernel, count, stream.native_handle());
  TORCH_CHECK(error == nullptr, "CUDA refused to launch the kernel: ", error);
#else
  TORCH_CHECK_NOT_IMPLEMENTED(false, "this operator was built without nvcc and cannot run on ",
                              device);
#endif
}

}  // namespace opvet::ops
