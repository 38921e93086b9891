#include "csrc/bindings/bindings.h"
#include "csrc/watch/checked_call.h"
#include "csrc/watch/observer.h"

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

// The tensors in a tuple of tensors and scalars, or the one tensor, each with its place.
struct FlatValues {
  // Null for anything else, which Python has to take apart.
  static std::optional<FlatValues> Of(py::handle values) {
    FlatValues flat;
    if (values.is_none()) return flat;
    if (!PyTuple_CheckExact(values.ptr())) {
      return flat.Add(values, Place::kWhole) ? std::optional(std::move(flat)) : std::nullopt;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(values.ptr()); ++i) {
      if (!flat.Add(PyTuple_GET_ITEM(values.ptr(), i), i)) return std::nullopt;
    }
    return flat;
  }

  bool Add(py::handle value, int place) {
    PyObject* const object = value.ptr();
    if (value.is_none() || PyLong_Check(object) || PyFloat_Check(object) ||
        PyUnicode_Check(object)) {
      return true;
    }
    const c10::DispatchKeySet wrappers({c10::DispatchKey::Functionalize,
                                        c10::DispatchKey::FuncTorchGradWrapper,
                                        c10::DispatchKey::FuncTorchBatched});
    py::detail::make_caster<at::Tensor> caster;
    if (!caster.load(value, /*convert=*/false)) return false;
    tensors.push_back(py::detail::cast_op<at::Tensor&&>(std::move(caster)));
    places.push_back(place);
    return !tensors.back().key_set().has_any(wrappers);
  }

  std::vector<at::Tensor> tensors;
  c10::SmallVector<int, 8> places;
};

// The check of a Function's forward in a live program. Most calls have nothing to tell, and end
// here, before Python has named a tensor.
class FlatForward {
 public:
  explicit FlatForward(FlatValues arguments)
      : arguments_(std::move(arguments)),
        check_(OperandsOf(arguments_.tensors), nullptr, /*live=*/true) {}

  // Null if Python has to check the call, and to tell of any failure.
  static std::unique_ptr<FlatForward> Start(py::handle arguments) {
    try {
      std::optional<FlatValues> flat = FlatValues::Of(arguments);
      return flat ? std::make_unique<FlatForward>(std::move(*flat)) : nullptr;
    } catch (const std::exception&) {
      return nullptr;
    }
  }

  // None if there may be something to tell, which Finish then gives. Otherwise a tuple with
  // (its place, is_result, the other's place, is_buffer) for each saved tensor that the caller
  // sees.
  py::object Settle(py::handle output, py::handle ctx) {
    try {
      const std::optional<FlatValues> results = FlatValues::Of(output);
      static const py::handle kSaved = PyUnicode_InternFromString("to_save"),
                              kDirty = PyUnicode_InternFromString("dirty_tensors");
      const std::optional<FlatValues> saved = FlatValues::Of(ctx.attr(kSaved));
      if (!results || !saved || !ctx.attr(kDirty).is_none()) return py::none();
      verdict_ = Finish(results->tensors, std::vector<bool>(arguments_.tensors.size()));
      if (*verdict_ || Observer::Collectives() != collectives_at_start) return py::none();
      return saved->tensors.empty() ? py::tuple() : Shared(*saved, *results, ctx);
    } catch (const std::exception&) {
      return py::none();
    }
  }

  std::optional<Effects> Finish(const std::vector<at::Tensor>& results,
                                const std::vector<bool>& writable) const {
    return verdict_ ? *verdict_ : FinishAutogradCall(check_, results, writable);
  }

  const uint64_t collectives_at_start = Observer::Collectives();

 private:
  py::tuple Shared(const FlatValues& saved, const FlatValues& results, py::handle ctx) const {
    py::list shared;
    for (size_t s = 0; s < saved.tensors.size(); ++s) {
      const Footprint footprint(saved.tensors[s]);
      for (const FlatValues* const visible : {&arguments_, &results}) {
        const auto found = std::ranges::find_if(visible->tensors, [&](const at::Tensor& other) {
          return footprint.MayShareElements(Footprint(other));
        });
        if (found == visible->tensors.end()) continue;
        const bool is_result = visible == &results;
        shared.append(py::make_tuple(
            saved.places[s], is_result, visible->places[found - visible->tensors.begin()],
            is_result ? HasNoGradient(*found, ctx) : !found->requires_grad()));
        break;
      }
    }
    return py::tuple(shared);
  }

  static bool HasNoGradient(const at::Tensor& result, py::handle ctx) {
    const FlatValues marked = FlatValues::Of(ctx.attr("non_differentiable")).value();
    return !(result.is_floating_point() || result.is_complex()) ||
           std::ranges::any_of(marked.tensors,
                               [&](const at::Tensor& t) { return t.is_same(result); });
  }

  const FlatValues arguments_;
  const CheckedCall check_;
  std::optional<std::optional<Effects>> verdict_;  // Once Settle has it.
};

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

  py::class_<FlatForward>(m, "FlatForward")
      .def("settle", &FlatForward::Settle)
      .def("finish", &FlatForward::Finish)
      .def_readonly("collectives_at_start", &FlatForward::collectives_at_start);
  m.def("start_flat_forward", &FlatForward::Start);

  m.def("first_overlapping", &FirstOverlapping);
}

}  // namespace opvet
