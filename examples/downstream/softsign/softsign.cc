// The operators' schemas, preconditions and allocation.

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/library.h>

#include "softsign/kernels.h"

namespace downstream {
namespace {

template <typename Kernel>
void Launch(Kernel kernel, const at::Tensor& x) {
  const int64_t count = x.numel();
  if (x.is_cpu()) {
    for (int64_t i = 0; i < count; ++i) kernel(i);
    return;
  }
#ifdef OPVET_WITH_CUDA
  const c10::DeviceGuard guard(x.device());
  const c10::Stream stream = c10::impl::VirtualGuardImpl(at::kCUDA).getStream(x.device());
  const char* error = LaunchOnCuda(kernel, count, stream.native_handle());
  TORCH_CHECK(error == nullptr, "softsign: ", error);
#else
  TORCH_CHECK(false, "softsign was built without nvcc");
#endif
}

at::Tensor Dense(const char* name, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.scalar_type() == at::kFloat, name, " must be float32, not ", tensor.dtype());
  return tensor.contiguous();
}

at::Tensor Softsign(const at::Tensor& x) {
  const at::Tensor dense_x = Dense("x", x);
  at::Tensor y = at::empty(x.sizes(), x.options());
  Launch(Forward{dense_x.const_data_ptr<float>(), y.mutable_data_ptr<float>()}, x);
  return y;
}

at::Tensor SoftsignBackward(const at::Tensor& grad_y, const at::Tensor& x) {
  TORCH_CHECK(grad_y.sizes() == x.sizes() && grad_y.device() == x.device(),
              "grad_y must have the shape and the device of x");
  const at::Tensor dense_grad_y = Dense("grad_y", grad_y), dense_x = Dense("x", x);
  at::Tensor grad_x = at::empty(x.sizes(), x.options());
  const Backward kernel{dense_grad_y.const_data_ptr<float>(), dense_x.const_data_ptr<float>(),
                        grad_x.mutable_data_ptr<float>()};
  Launch(kernel, x);
  return grad_x;
}

void RegisterKernels(torch::Library& library) {
  library.impl("softsign", &Softsign);
  library.impl("softsign_backward", &SoftsignBackward);
}

}  // namespace

TORCH_LIBRARY(downstream, library) {
  library.def("softsign(Tensor x) -> Tensor");
  library.def("softsign_backward(Tensor grad_y, Tensor x) -> Tensor");
}

TORCH_LIBRARY_IMPL(downstream, CPU, library) { RegisterKernels(library); }
TORCH_LIBRARY_IMPL(downstream, CUDA, library) { RegisterKernels(library); }

}  // namespace downstream
