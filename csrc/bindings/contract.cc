#include "csrc/bindings/bindings.h"
#include "csrc/watch/checked_call.h"

namespace py = pybind11;

namespace opvet {
namespace {

// For calls that have no schema; see Contract::OfAutograd. Null if there is nothing to tell.
std::optional<Effects> FinishAutogradCall(const CheckedCall& check,
                                          const std::vector<at::Tensor>& results,
                                          const std::vector<bool>& writable) {
  std::vector<at::Tensor> arguments;
  for (const Operand& argument : check.arguments()) arguments.push_back(argument.tensor);
  Effects effects = check.Finish(Contract::OfAutograd(arguments, writable, results),
                                 OperandsOf(results), /*takes_blame=*/true);
  const bool nothing = effects.writes.empty() && effects.aliases.empty() &&
                       effects.unchecked.empty() && effects.pending.empty();
  return nothing ? std::nullopt : std::optional(std::move(effects));
}

// For each of `tensors`, the index of the first of `others` that may have an element in common
// with it, or -1.
py::list FirstOverlapping(const std::vector<at::Tensor>& tensors,
                          const std::vector<at::Tensor>& others) {
  const std::vector<Footprint> footprints(others.begin(), others.end());
  py::list indices;
  for (const at::Tensor& tensor : tensors) {
    const Footprint footprint(tensor);
    const auto found = std::ranges::find_if(
        footprints, [&](const Footprint& other) { return footprint.MayShareElements(other); });
    indices.append(found == footprints.end() ? -1 : found - footprints.begin());
  }
  return indices;
}

}  // namespace

void BindContract(py::module_& m) {
  py::class_<Footprint>(m, "Footprint")
      .def(py::init<const at::Tensor&>())
      .def_property_readonly("known", &Footprint::known)
      .def("shares_storage", &Footprint::SharesStorage)
      .def("same_view", &Footprint::SameView)
      .def("may_share_elements", &Footprint::MayShareElements);

  py::class_<Place>(m, "Place").def_readonly("position", &Place::position);

  py::enum_<Change>(m, "Change")
      .value("NONE", Change::kNone)
      .value("VALUES", Change::kValues)
      .value("METADATA", Change::kMetadata)
      .value("UNMEASURED", Change::kUnmeasured);

  py::class_<Write>(m, "Write")
      .def_readonly("argument", &Write::argument)
      .def_readonly("change", &Write::change)
      .def_readonly("declared", &Write::declared)
      .def_readonly("inherited", &Write::inherited)
      .def_readonly("footprint", &Write::footprint);

  py::class_<Alias>(m, "Alias")
      .def_readonly("result", &Alias::result)
      .def_readonly("source", &Alias::source)
      .def_readonly("source_is_result", &Alias::source_is_result)
      .def_readonly("declared", &Alias::declared)
      .def_readonly("inherited", &Alias::inherited)
      .def_readonly("tracked", &Alias::tracked)
      .def_readonly("footprint", &Alias::footprint);

  py::class_<Comparison>(m, "Comparison").def_readonly("argument", &Comparison::argument);

  py::class_<Effects>(m, "Effects")
      .def_readonly("writes", &Effects::writes)
      .def_readonly("aliases", &Effects::aliases)
      .def_readonly("unchecked", &Effects::unchecked)
      .def_readonly("pending", &Effects::pending);

  py::class_<CheckedCall>(m, "CheckedCall")
      .def(py::init([](const std::vector<at::Tensor>& arguments, bool live) {
        return std::make_unique<CheckedCall>(OperandsOf(arguments), nullptr, live);
      }))
      .def("finish", &FinishAutogradCall);

  m.def("first_overlapping", &FirstOverlapping);
}

}  // namespace opvet
