#include "csrc/watch/observer.h"

#include <pybind11/stl.h>

#include <optional>

#include "csrc/bindings/binders.h"
#include "csrc/watch/call_log.h"

namespace py = pybind11;

namespace opvet {
namespace {

// Python decides when an object dies, so observing ends with close() instead.
struct Recorder {
  Recorder() {
    observer.emplace(log, ObserverOptions{.builtin_operators = true, .exhaustive = true});
  }

  std::shared_ptr<CallLog> log = std::make_shared<CallLog>();
  std::optional<Observer> observer;
};

}  // namespace

void BindObserver(py::module_& m) {
  py::class_<OperatorInfo>(m, "OperatorInfo")
      .def_readonly("name", &OperatorInfo::name)
      .def_readonly("schema", &OperatorInfo::schema)
      .def_readonly("registration", &OperatorInfo::registration)
      .def_readonly("builtin", &OperatorInfo::builtin)
      .def("argument_name", &OperatorInfo::ArgumentName)
      .def("result_name", &OperatorInfo::ResultName);

  py::class_<CallRecord>(m, "CallRecord")
      .def_property_readonly(
          "op", [](const CallRecord& record) -> const OperatorInfo& { return *record.op; })
      .def_readonly("effects", &CallRecord::effects);

  py::class_<Recorder>(m, "Recorder")
      .def(py::init<>())
      .def("take_records", [](Recorder& self) { return self.log->TakeRecords(); })
      .def("take_failures", [](Recorder& self) { return self.log->TakeFailures(); })
      .def("close", [](Recorder& self) { self.observer.reset(); });

  m.def("observer_sees_this_thread", &Observer::SeesThisThread);
  m.def("collectives_on_this_thread", &Observer::Collectives);
}

}  // namespace opvet
