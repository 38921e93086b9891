#include <c10/util/Exception.h>

#include "csrc/bindings/binders.h"

namespace opvet {
namespace {

class DroppedWarnings : public c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

void BindWarnings(pybind11::module_& m) {
  // Under torch.ops, PyTorch's C++ warnings go straight to stderr, past Python's filters.
  m.def("without_warnings", [](const pybind11::object& function) {
    DroppedWarnings handler;
    const c10::WarningUtils::WarningHandlerGuard guard(&handler);
    return function();
  });
}

}  // namespace opvet
