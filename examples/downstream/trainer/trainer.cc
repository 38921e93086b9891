// Fits softsign(x w) to a target under opvet::Watch. Fails if an operator breaks its schema.

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>

#include <cstdlib>
#include <iostream>

#include "opvet/watch.h"

namespace {

using at::Tensor;

constexpr int kSteps = 100;
constexpr double kLearningRate = 0.1;

// Returns the last loss.
float Train() {
  auto& dispatcher = c10::Dispatcher::singleton();
  const auto softsign =
      dispatcher.findSchemaOrThrow("downstream::softsign", "").typed<Tensor(const Tensor&)>();
  const auto softsign_backward = dispatcher.findSchemaOrThrow("downstream::softsign_backward", "")
                                     .typed<Tensor(const Tensor&, const Tensor&)>();

  const Tensor x = at::arange(64, at::kFloat).square().sin().view({16, 4});
  const Tensor target = softsign.call(x.mean(1));
  const Tensor w = x.new_zeros({4});
  Tensor error;
  for (int step = 0; step < kSteps; ++step) {
    const Tensor z = x.mv(w);
    error = softsign.call(z).sub(target);
    w.sub_(x.t().mv(softsign_backward.call(error, z)), kLearningRate);
  }
  return error.square().mean().item<float>();
}

}  // namespace

int main() {
  const opvet::Watch watch;
  const float loss = Train();
  const opvet::Report report = watch.Read();
  std::cout << "loss " << loss << '\n' << report;
  const bool watched = report.calls_checked >= 2 * kSteps;
  return watched && report.ok() && loss < 1e-4 ? EXIT_SUCCESS : EXIT_FAILURE;
}
