#include "csrc/bindings/bindings.h"
#include "csrc/contract/call_check.h"

namespace py = pybind11;

namespace opvet {
namespace {

// For calls that have no schema; see Contract::OfAutograd.
Effects FinishAutogradCall(const CallCheck& check, const std::vector<at::Tensor>& results,
                           const std::vector<bool>& writable) {
  std::vector<at::Tensor> arguments;
  for (const Operand& argument : check.arguments()) arguments.push_back(argument.tensor);
  return check.Finish(Contract::OfAutograd(arguments, writable, results), OperandsOf(results));
}

}  // namespace

void BindContract(py::module_& m) {
  py::class_<Footprint>(m, "Footprint")
      .def(py::init<const at::Tensor&>())
      .def_property_readonly("known", &Footprint::known)
      .def("shares_storage", &Footprint::SharesStorage)
      .def("same_view", &Footprint::SameView)
      .def("may_share_elements", &Footprint::MayShareElements);

  py::class_<Place>(m, "Place")
      .def_readonly("position", &Place::position)
      .def_property_readonly("item", [](const Place& place) {
        return place.item == Place::kWhole ? std::nullopt : std::optional(place.item);
      });

  py::enum_<Change>(m, "Change")
      .value("NONE", Change::kNone)
      .value("VALUES", Change::kValues)
      .value("METADATA", Change::kMetadata)
      .value("UNMEASURED", Change::kUnmeasured);

  py::class_<Write>(m, "Write")
      .def_readonly("argument", &Write::argument)
      .def_readonly("change", &Write::change)
      .def_readonly("declared", &Write::declared)
      .def_readonly("footprint", &Write::footprint);

  py::class_<Alias>(m, "Alias")
      .def_readonly("result", &Alias::result)
      .def_readonly("source", &Alias::source)
      .def_readonly("source_is_result", &Alias::source_is_result)
      .def_readonly("declared", &Alias::declared)
      .def_readonly("tracked", &Alias::tracked)
      .def_readonly("footprint", &Alias::footprint);

  py::class_<Effects>(m, "Effects")
      .def_readonly("writes", &Effects::writes)
      .def_readonly("aliases", &Effects::aliases)
      .def_readonly("unchecked", &Effects::unchecked);

  py::class_<CallCheck>(m, "CallCheck")
      .def(py::init([](const std::vector<at::Tensor>& arguments) {
        return CallCheck(OperandsOf(arguments));
      }))
      .def("finish", &FinishAutogradCall, py::arg("results"), py::arg("writable"));
}

}  // namespace opvet
