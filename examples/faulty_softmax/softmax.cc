// A softmax with a temperature, FAULTY ON PURPOSE. Its result is right, so a test that compares it
// with a reference passes. It also overwrites `logits`, which its schema does not declare.

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace opvet::examples {
namespace {

at::Tensor Softmax(const at::Tensor& logits, double temperature) {
  TORCH_CHECK(logits.dim() == 2 && logits.scalar_type() == at::kFloat,
              "logits must be a float32 matrix");
  TORCH_CHECK(temperature > 0, "temperature must be positive");

  // The fault: contiguous() copies only if it has to, so this "scratch" is usually the caller's
  // tensor. The cure is logits.clone(at::MemoryFormat::Contiguous).
  const at::Tensor scratch = logits.contiguous();
  at::Tensor result = logits.new_empty(logits.sizes());

  const int64_t width = logits.size(1);
  for (int64_t start = 0; start < logits.numel(); start += width) {
    float* row = scratch.data_ptr<float>() + start;
    float* probabilities = result.data_ptr<float>() + start;
    const float largest = *std::max_element(row, row + width);
    double total = 0;
    for (int64_t i = 0; i < width; ++i) {
      row[i] = std::exp((row[i] - largest) / temperature);
      total += row[i];
    }
    for (int64_t i = 0; i < width; ++i) probabilities[i] = row[i] / total;
  }
  return result;
}

at::Tensor FakeSoftmax(const at::Tensor& logits, double /*temperature*/) {
  return logits.new_empty_symint(logits.sym_sizes());
}

}  // namespace

TORCH_LIBRARY(opvet_examples, library) {
  library.def("faulty_softmax(Tensor logits, float temperature) -> Tensor");
  library.impl("faulty_softmax", c10::kCPU, &Softmax);
  library.impl("faulty_softmax", c10::kMeta, &FakeSoftmax);
  // It is meant for sampling, and says so if it is asked for a gradient.
  library.impl("faulty_softmax", c10::kAutograd, torch::autograd::autogradNotImplementedFallback());
}

}  // namespace opvet::examples
