// Trains a small libtorch model whose activation is a custom operator, under opvet::Watch.
// The faulty operator trains without a complaint from PyTorch, on wrong gradients.

#include <ATen/core/dispatch/Dispatcher.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <cmath>
#include <fstream>
#include <iostream>
#include <string>

#include "opvet/watch.h"

namespace {

// contiguous() returns `x` itself when it can, so this kernel works in its caller's tensor.
at::Tensor FaultySquash(const at::Tensor& x) {
  const at::Tensor scratch = x.contiguous();
  float* values = scratch.data_ptr<float>();
  for (int64_t i = 0; i < scratch.numel(); ++i) values[i] = std::tanh(values[i]);
  return scratch.clone();
}

at::Tensor SoundSquash(const at::Tensor& x) { return FaultySquash(x.clone()); }

TORCH_LIBRARY(example, library) {
  library.def("faulty_squash(Tensor x) -> Tensor");
  library.def("sound_squash(Tensor x) -> Tensor");
  library.impl("faulty_squash", c10::kCPU, FaultySquash);
  library.impl("sound_squash", c10::kCPU, SoundSquash);
}

struct Squash : torch::autograd::Function<Squash> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;

  static at::Tensor forward(Context* context, const at::Tensor& x, const std::string& name) {
    context->save_for_backward({x});
    const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
    return op.typed<at::Tensor(const at::Tensor&)>().call(x);
  }

  static Tensors backward(Context* context, Tensors gradients) {
    const at::Tensor x = context->get_saved_variables()[0];
    return {gradients[0] * (1 - x.tanh().square()), {}};
  }
};

constexpr int kSteps = 20;

// Returns the last loss.
float Train(const std::string& activation) {
  at::manual_seed(0);
  torch::nn::Linear hidden(4, 16), head(16, 1);
  torch::optim::SGD optimizer({hidden->weight, hidden->bias, head->weight, head->bias}, 0.05);
  const at::Tensor x = at::randn({32, 4}), target = x.sum(1, /*keepdim=*/true).sin();
  at::Tensor loss;
  for (int step = 0; step < kSteps; ++step) {
    optimizer.zero_grad();
    loss = at::mse_loss(head(Squash::apply(hidden(x), activation)), target);
    loss.backward();
    optimizer.step();
  }
  return loss.item<float>();
}

TEST(Training, TheWatchFindsTheFaultyOperator) {
  const opvet::Watch watch;
  Train("example::faulty_squash");
  const opvet::Report report = watch.Read();
  std::cout << report;

  ASSERT_EQ(report.findings.size(), 1);
  const opvet::Finding& finding = report.findings[0];
  EXPECT_EQ(finding.code, "undeclared-mutation");
  EXPECT_EQ(finding.op, "example::faulty_squash");
  EXPECT_EQ(finding.argument, "x");
  EXPECT_EQ(finding.calls, kSteps);
}

TEST(Training, TheSoundOperatorPassesWithTheSameLoss) {
  const float unwatched = Train("example::sound_squash");
  const opvet::Watch watch(opvet::Watch::Ops::kAll);
  EXPECT_EQ(Train("example::sound_squash"), unwatched);
  const opvet::Report report = watch.Read();
  EXPECT_TRUE(report.ok()) << report;
  EXPECT_GT(report.calls_checked, 10 * kSteps);
}

TEST(Training, NeedsNoPython) {
  std::ifstream file("/proc/self/maps");
  const std::string maps(std::istreambuf_iterator<char>(file), {});
  EXPECT_NE(maps.find("libtorch_cpu"), std::string::npos);
  EXPECT_EQ(maps.find("libpython"), std::string::npos);
  EXPECT_EQ(maps.find("libtorch_python"), std::string::npos);
}

}  // namespace
