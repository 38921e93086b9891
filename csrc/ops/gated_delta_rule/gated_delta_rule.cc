// The gated delta rule's operators: schemas, preconditions and allocation. kernels.h has the
// arithmetic, and ops.py the fake kernels and the autograd.Function.

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <tuple>

#include "csrc/ops/common/launch.h"
#include "csrc/ops/gated_delta_rule/kernels.h"

namespace opvet::ops::gated_delta_rule {
namespace {

using at::Tensor;

// Checked arguments, in the layout that the kernels take. Any of them may be the caller's tensor.
class Arguments {
 public:
  Arguments(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
            std::optional<double> scale, const std::optional<Tensor>& initial_state) {
    TORCH_CHECK(q.dim() == 4, "q must be [batch, length, heads, K], not ", q.sizes());
    TORCH_CHECK(v.dim() == 4, "v must be [batch, length, heads, V], not ", v.sizes());
    TORCH_CHECK(q.scalar_type() == at::kFloat || q.scalar_type() == at::kBFloat16,
                "q must be float32 or bfloat16, not ", q.dtype());
    batch = q.size(0), length = q.size(1), heads = q.size(2), K = q.size(3), V = v.size(3);
    q_ = q.contiguous();
    k_ = LikeQ("k", k, q.sizes());
    v_ = LikeQ("v", v, {batch, length, heads, V});
    g_ = AsFloat("g", g, {batch, length, heads});
    beta_ = AsFloat("beta", beta, {batch, length, heads});
    state = initial_state ? AsFloat("initial_state", *initial_state, StateShape())
                          : g_.new_zeros(StateShape());
    scale_ = scale.value_or(1 / std::sqrt(std::max<int64_t>(K, 1)));
  }

  Tensor LikeQ(const char* name, const Tensor& tensor, at::IntArrayRef shape) const {
    CheckShapeAndDevice(name, tensor, shape);
    TORCH_CHECK(tensor.dtype() == q_.dtype(), name, " must have the dtype of q, ", q_.dtype(),
                ", not ", tensor.dtype());
    return tensor.contiguous();
  }

  // Models keep gates and states in float32 beside a bfloat16 q, so either dtype will do.
  Tensor AsFloat(const char* name, const Tensor& tensor, at::IntArrayRef shape) const {
    CheckShapeAndDevice(name, tensor, shape);
    TORCH_CHECK(tensor.scalar_type() == at::kFloat || tensor.scalar_type() == at::kBFloat16, name,
                " must be float32 or bfloat16, not ", tensor.dtype());
    return ContiguousFloat(tensor);
  }

  std::array<int64_t, 4> StateShape() const { return {batch, heads, K, V}; }

  // Launches make_kernel(Inputs<T>), for the element type T of q, over every sequence.
  void LaunchSequences(auto make_kernel) const {
    const auto launch = [&]<typename T>() {
      const Inputs<T> in{In<T>(q_), In<T>(k_), In<T>(v_), In<float>(g_), In<float>(beta_), length,
                         heads,     K,         V,         scale_};
      Launch(make_kernel(in), q_.device(), batch * heads, length * K * V);
    };
    if (q_.scalar_type() == at::kBFloat16) return launch.template operator()<BFloat16>();
    launch.template operator()<float>();
  }

  int64_t batch, length, heads, K, V;
  Tensor state;  // The initial one.

 private:
  void CheckShapeAndDevice(const char* name, const Tensor& tensor, at::IntArrayRef shape) const {
    TORCH_CHECK(tensor.sizes() == shape, name, " must have shape ", shape, ", not ",
                tensor.sizes());
    TORCH_CHECK(tensor.device() == q_.device(), name, " is on ", tensor.device(), " but q is on ",
                q_.device());
  }

  Tensor q_, k_, v_, g_, beta_;
  float scale_;
};

std::tuple<Tensor, Tensor> Forward(const Tensor& q, const Tensor& k, const Tensor& v,
                                   const Tensor& g, const Tensor& beta, std::optional<double> scale,
                                   const std::optional<Tensor>& initial_state) {
  const Arguments args(q, k, v, g, beta, scale, initial_state);

  const Tensor out = v.new_empty(v.sizes());
  const Tensor state = args.state.clone(at::MemoryFormat::Contiguous);  // The kernel writes it.
  const Tensor scratch = state.new_empty({args.batch, args.heads, args.V});
  args.LaunchSequences([&]<typename T>(const Inputs<T>& in) {
    return ForwardKernel<T>{in, Out<T>(out), Out<float>(state), Out<float>(scratch)};
  });
  return {out, state};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> Backward(
    const Tensor& grad_out, const Tensor& grad_final_state, const Tensor& q, const Tensor& k,
    const Tensor& v, const Tensor& g, const Tensor& beta, std::optional<double> scale,
    const std::optional<Tensor>& initial_state) {
  const Arguments args(q, k, v, g, beta, scale, initial_state);
  const Tensor dense_grad_out = args.LikeQ("grad_out", grad_out, v.sizes());
  // A copy, because the kernel writes it and other nodes of the graph may share a cotangent.
  const Tensor grad_state = args.AsFloat("grad_final_state", grad_final_state, args.StateShape())
                                .clone(at::MemoryFormat::Contiguous);

  const Tensor grad_q = q.new_empty(q.sizes());
  const Tensor grad_k = k.new_empty(k.sizes());
  const Tensor grad_v = v.new_empty(v.sizes());
  const Tensor grad_g = grad_state.new_empty(g.sizes());
  const Tensor grad_beta = grad_state.new_empty(beta.sizes());

  const int64_t sequences = args.batch * args.heads;
  const int64_t chunk_length = std::max<int64_t>(std::sqrt(args.length), 1);
  const int64_t chunks = (args.length + chunk_length - 1) / chunk_length;
  const Tensor states = grad_state.new_empty({sequences, chunks + chunk_length, args.K, args.V});
  const Tensor vectors = grad_state.new_empty({sequences, 1 + chunk_length, args.V});
  args.LaunchSequences([&]<typename T>(const Inputs<T>& in) {
    return BackwardKernel<T>{
        .in = in,
        .initial_states = In<float>(args.state),
        .grad_out = In<T>(dense_grad_out),
        .grad_q = Out<T>(grad_q),
        .grad_k = Out<T>(grad_k),
        .grad_v = Out<T>(grad_v),
        .grad_g = Out<float>(grad_g),
        .grad_beta = Out<float>(grad_beta),
        .grad_states = Out<float>(grad_state),
        .chunks = chunks,
        .chunk_length = chunk_length,
        .state_scratch = Out<float>(states),
        .vector_scratch = Out<float>(vectors),
    };
  });
  return {grad_q,
          grad_k,
          grad_v,
          grad_g.to(g.scalar_type()),
          grad_beta.to(beta.scalar_type()),
          initial_state ? grad_state.to(initial_state->scalar_type()) : grad_state};
}

void RegisterKernels(torch::Library& library) {
  library.impl("gated_delta_rule_forward", &Forward);
  library.impl("gated_delta_rule_backward", &Backward);
}

}  // namespace

// A fragment, because several libraries define operators in this namespace.
TORCH_LIBRARY_FRAGMENT(opvet_ops, library) {
  library.def(
      "gated_delta_rule_forward(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, "
      "float? scale, Tensor? initial_state) -> (Tensor, Tensor)");
  library.def(
      "gated_delta_rule_backward(Tensor grad_out, Tensor grad_final_state, "
      "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, float? scale, Tensor? initial_state) "
      "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
}

TORCH_LIBRARY_IMPL(opvet_ops, CPU, library) { RegisterKernels(library); }
TORCH_LIBRARY_IMPL(opvet_ops, CUDA, library) { RegisterKernels(library); }

// The Function calls these with autograd off. A derivative of the operators themselves, such as a
// second order through the Function, must raise: by default torch only warns, and leaves it out.
TORCH_LIBRARY_IMPL(opvet_ops, Autograd, library) {
  library.impl("gated_delta_rule_forward", torch::autograd::autogradNotImplementedFallback());
  library.impl("gated_delta_rule_backward", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace opvet::ops::gated_delta_rule
