#include "csrc/guard/guard.h"

#include <memory>
#include <utility>

#include "csrc/bindings/binders.h"

namespace py = pybind11;

namespace opvet {
namespace {

// A tracker lasts as long as its last allocation, which any thread may free, without the GIL. So
// the Python function belongs to this object, and the tracker gets a weak reference.
struct PythonGuard {
  std::shared_ptr<py::object> choose;
  std::unique_ptr<Guard> guard;
};

unsigned Choose(const std::weak_ptr<py::object>& function, const Request& request) {
  // A worker of a thread pool would wait for a GIL that its caller may hold.
  if (PyGILState_GetThisThreadState() == nullptr) return 0;
  const py::gil_scoped_acquire gil;
  const std::shared_ptr<py::object> choose = function.lock();
  if (!choose) return 0;
  return (*choose)(request.serial, request.size, request.builtin_operator, request.custom_operator)
      .cast<unsigned>();
}

PythonGuard Open(Word poison, bool vary_poison, bool inspect, bool devices, bool cpu_as_device,
                 const py::object& choose) {
  PythonGuard self;
  GuardOptions options{poison, vary_poison, inspect, devices, cpu_as_device, nullptr};
  if (!choose.is_none()) {
    self.choose = std::make_shared<py::object>(choose);
    options.choose = [function = std::weak_ptr(self.choose)](const Request& request) {
      return Choose(function, request);
    };
  }
  self.guard = std::make_unique<Guard>(std::move(options));
  return self;
}

py::list Inspect(PythonGuard& self) {
  py::list breaches;
  for (const Breach& b : self.guard->Inspect()) {
    breaches.append(py::make_tuple(b.serial, b.address, b.size, b.bytes.begin, b.bytes.end));
  }
  return breaches;
}

}  // namespace

void BindGuard(py::module_& m) {
  py::class_<PythonGuard>(m, "Guard")
      .def(py::init(&Open), py::arg("poison"), py::arg("vary_poison"), py::arg("inspect"),
           py::arg("devices"), py::arg("cpu_as_device"), py::arg("choose"))
      .def("inspect", &Inspect)
      .def("live_bytes", [](const PythonGuard& self) { return self.guard->LiveBytes(); })
      .def("allocated",
           [](const PythonGuard& self) {
             const AllocationTotals totals = self.guard->Allocated();
             return py::make_tuple(totals.largest, totals.total, totals.number);
           })
      .def("close", [](PythonGuard& self) { self.guard->Close(); });
}

}  // namespace opvet
