// Sound and faulty operators, registered for as long as the object lives.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "tests/csrc/contract/tensors.h"

namespace opvet::testing {

inline at::Tensor Call(const char* name, const at::Tensor& x) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  return op.typed<at::Tensor(const at::Tensor&)>().call(x);
}

class Operators {
 public:
  Operators() {
    Define("sound", [](const at::Tensor& x) { return x.mul(2); });
    Define("writes", [](const at::Tensor& x) { return Nudge(x), x.mul(2); });
    Define("aliases", [](const at::Tensor& x) { return x.alias(); });
    Define("calls_writes", [](const at::Tensor& x) { return Call("t::writes", x); });
    Define("throws", [](const at::Tensor& x) -> at::Tensor {
      Nudge(x);
      TORCH_CHECK(false, "refused");
    });
  }

 private:
  void Define(const std::string& name, at::Tensor (*kernel)(const at::Tensor&)) {
    library_.def((name + "(Tensor x) -> Tensor").c_str());
    library_.impl(name.c_str(), c10::DispatchKey::CompositeExplicitAutograd, kernel);
  }

  torch::Library library_{torch::Library::FRAGMENT, "t", std::nullopt, __FILE__, __LINE__};
};

}  // namespace opvet::testing
