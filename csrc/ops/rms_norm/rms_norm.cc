// The RMS norm operators: schemas, preconditions and allocation. kernels.h has the arithmetic, and
// ops.py the fake kernels and autograd.

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cstdint>
#include <tuple>

#include "csrc/ops/common/launch.h"
#include "csrc/ops/rms_norm/kernels.h"

namespace opvet::ops::rms_norm {
namespace {

bool IsSupported(const at::Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  return dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16;
}

// Calls body<T>() for the element type of a supported tensor.
void WithElementType(const at::Tensor& tensor, auto body) {
  if (tensor.scalar_type() == at::kHalf) return body.template operator()<Half>();
  if (tensor.scalar_type() == at::kBFloat16) return body.template operator()<BFloat16>();
  body.template operator()<float>();
}

// The weight need not have the dtype of x: under autocast it stays float32.
void CheckNorm(const at::Tensor& x, const at::Tensor& weight, double eps) {
  TORCH_CHECK(IsSupported(x), "x must be float32, float16 or bfloat16, not ", x.dtype());
  TORCH_CHECK(IsSupported(weight), "weight must be float32, float16 or bfloat16, not ",
              weight.dtype());
  TORCH_CHECK(x.dim() > 0, "x must have at least one dimension");
  TORCH_CHECK(weight.dim() == 1 && weight.size(0) == x.size(-1), "weight must have shape [",
              x.size(-1), "], the last dimension of x, not ", weight.sizes());
  TORCH_CHECK(weight.device() == x.device(), "weight is on ", weight.device(), " but x is on ",
              x.device());
  TORCH_CHECK(eps >= 0, "eps must be 0 or more, not ", eps);
}

void CheckLikeX(const char* name, const at::Tensor& tensor, const at::Tensor& x) {
  TORCH_CHECK(tensor.sizes() == x.sizes(), name, " must have the shape of x, ", x.sizes(), ", not ",
              tensor.sizes());
  TORCH_CHECK(tensor.dtype() == x.dtype(), name, " must have the dtype of x, ", x.dtype(), ", not ",
              tensor.dtype());
  TORCH_CHECK(tensor.device() == x.device(), name, " is on ", tensor.device(), " but x is on ",
              x.device());
}

// False where ATen cannot tell, which is only for tensors that are not contiguous.
bool KnownToOverlap(const at::Tensor& a, const at::Tensor& b) {
  const at::MemOverlapStatus status = at::get_overlap_status(a, b);
  return status == at::MemOverlapStatus::Full || status == at::MemOverlapStatus::Partial;
}

int64_t CountRows(const at::Tensor& x) { return x.numel() == 0 ? 0 : x.numel() / x.size(-1); }

Norm MakeNorm(const at::Tensor& float_weight, double eps) {
  return {In<float>(float_weight), float_weight.numel(), static_cast<float>(eps)};
}

at::Tensor Forward(const at::Tensor& x, const at::Tensor& weight, double eps) {
  CheckNorm(x, weight, eps);

  const at::Tensor dense_x = x.contiguous();
  const at::Tensor float_weight = ContiguousFloat(weight);
  // Not empty_like, which would take over the strides of a transposed x.
  at::Tensor y = at::empty(x.sizes(), x.options());
  WithElementType(x, [&]<typename T>() {
    const ForwardKernel<T> kernel{MakeNorm(float_weight, eps), In<T>(dense_x), Out<T>(y)};
    Launch(kernel, x.device(), CountRows(x), x.size(-1));
  });
  return y;
}

std::tuple<at::Tensor, at::Tensor> Backward(const at::Tensor& grad_y, const at::Tensor& x,
                                            const at::Tensor& weight, double eps) {
  CheckNorm(x, weight, eps);
  CheckLikeX("grad_y", grad_y, x);

  const at::Tensor dense_grad_y = grad_y.contiguous();  // That of y.sum() has strides of 0.
  const at::Tensor dense_x = x.contiguous();
  const at::Tensor float_weight = ContiguousFloat(weight);
  const int64_t rows = CountRows(x);
  const int64_t groups = (rows + kRowsPerGroup - 1) / kRowsPerGroup;
  const at::Tensor grad_x = at::empty(x.sizes(), x.options());
  const at::Tensor shares = at::empty({groups, x.size(-1)}, float_weight.options());
  WithElementType(x, [&]<typename T>() {
    const BackwardKernel<T> kernel{
        .norm = MakeNorm(float_weight, eps),
        .rows = rows,
        .grad_y = In<T>(dense_grad_y),
        .x = In<T>(dense_x),
        .grad_x = Out<T>(grad_x),
        .grad_weight_shares = Out<float>(shares),
    };
    Launch(kernel, x.device(), groups, kRowsPerGroup * x.size(-1));
  });
  return {grad_x, shares.sum(0).to(weight.scalar_type())};
}

void FusedAdd(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& weight,
              double eps) {
  CheckNorm(x, weight, eps);
  CheckLikeX("residual", residual, x);
  at::assert_no_internal_overlap(x);
  at::assert_no_internal_overlap(residual);
  TORCH_CHECK(!KnownToOverlap(x, residual) && !KnownToOverlap(x, weight) &&
                  !KnownToOverlap(residual, weight),
              "x, residual and weight must not share memory");

  const at::Tensor dense_x = x.resolve_neg().contiguous();
  const at::Tensor dense_residual = residual.resolve_neg().contiguous();
  const at::Tensor float_weight = ContiguousFloat(weight.resolve_neg());
  WithElementType(x, [&]<typename T>() {
    const FusedAddKernel<T> kernel{MakeNorm(float_weight, eps), Out<T>(dense_x),
                                   Out<T>(dense_residual)};
    Launch(kernel, x.device(), CountRows(x), x.size(-1));
  });
  // Where the kernel wrote to a copy, the caller has yet to see it.
  if (!dense_residual.is_same(residual)) residual.copy_(dense_residual);
  if (!dense_x.is_same(x)) x.copy_(dense_x);
}

void RegisterKernels(torch::Library& library) {
  library.impl("rms_norm", &Forward);
  library.impl("rms_norm_backward", &Backward);
  library.impl("fused_add_rms_norm", &FusedAdd);
}

}  // namespace

// A fragment, because several libraries define operators in this namespace.
TORCH_LIBRARY_FRAGMENT(opvet_ops, library) {
  library.def("rms_norm(Tensor x, Tensor weight, float eps=1e-6) -> Tensor");
  library.def(
      "rms_norm_backward(Tensor grad_y, Tensor x, Tensor weight, float eps) -> (Tensor, Tensor)");
  library.def(
      "fused_add_rms_norm(Tensor(a!) x, Tensor(b!) residual, Tensor weight, float eps=1e-6) -> ()");
}

TORCH_LIBRARY_IMPL(opvet_ops, CPU, library) { RegisterKernels(library); }
TORCH_LIBRARY_IMPL(opvet_ops, CUDA, library) { RegisterKernels(library); }

// torch resolves lazily negated views (z.conj().imag) before a kernel sees them, but it expects a
// written argument to be returned. FusedAdd returns nothing, so it resolves them itself.
TORCH_LIBRARY_IMPL(opvet_ops, Negative, library) {
  library.impl("fused_add_rms_norm", torch::CppFunction::makeFallthrough());
}

}  // namespace opvet::ops::rms_norm
