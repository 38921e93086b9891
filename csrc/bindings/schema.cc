// Puts a call that a Python dispatch mode has caught through the contract check.
#include <ATen/EmptyTensor.h>
#include <ATen/core/function_schema.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <limits>
#include <set>
#include <tuple>
#include <unordered_map>

#include "csrc/bindings/bindings.h"
#include "csrc/contract/call_check.h"

namespace py = pybind11;

namespace opvet {
namespace {

// python/opvet/_schema/mode.py has the same numbers.
enum SchemaVerdict {
  kUndeclaredAlias,
  kReturnedInput,
  kDeclaredAlias,
  kUndeclaredWrite,
  kDeclaredWrite,
  kResultsAlias,
};

// Two positions and a SchemaVerdict. They sort in the order in which torch's mode comes upon them:
// for each argument its aliases and then its write, and the results among themselves last.
using SchemaEvent = std::tuple<int32_t, int32_t, int>;
constexpr int32_t kAfterAllResults = std::numeric_limits<int32_t>::max();

// A meta or fake tensor has a storage and no memory. One real byte stands in for each such storage,
// so that the alias rules apply to it as to any other.
class MetaStandIns {
 public:
  const at::Tensor& For(const at::Tensor& tensor) {
    const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
    if (!storage || !storage.device().is_meta() || tensor._is_zerotensor()) return tensor;
    auto& [kept, byte] = by_storage_[storage.unsafeGetStorageImpl()];
    if (!kept) {
      kept = storage;
      byte = at::detail::empty_cpu({1}, at::kByte);
      *byte.mutable_data_ptr<uint8_t>() = 0;
    }
    return byte;
  }

 private:
  std::unordered_map<const void*, std::pair<c10::Storage, at::Tensor>> by_storage_;
};

// The tensors in Python values, wrapper subclasses opened. Place::item counts the operands.
struct PythonOperands {
  // For an operand that a wrapper holds.
  struct Inner {
    size_t index;
    py::object wrapper, path;
    bool holds_data;
  };

  void Add(py::handle value, int32_t position) {
    if (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr())) {
      for (const py::handle item : value) Add(item, position);
    } else if (THPVariable_CheckExact(value.ptr())) {
      AddTensor(value, position);
    } else if (PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass))) {
      for (const auto& [path, held] : py::dict(open(value))) {
        const auto [tensor, holds_data] = held.cast<std::pair<py::object, bool>>();
        inners.push_back({operands.size(), py::reinterpret_borrow<py::object>(value),
                          py::reinterpret_borrow<py::object>(path), holds_data});
        AddTensor(tensor, position);
      }
    }
  }

  void AddTensor(py::handle tensor, int32_t position) {
    const Place place{position, static_cast<int32_t>(operands.size())};
    operands.push_back({place, stand_ins.For(THPVariable_Unpack(tensor.ptr()))});
  }

  // A wrapper may have come to hold other tensors than before the call.
  void Reopen(CallCheck& check) const {
    for (const Inner& inner : inners) {
      const py::dict held(open(inner.wrapper));
      if (!held.contains(inner.path)) continue;
      const py::object tensor = py::tuple(held[inner.path])[0];
      check.Rebind(inner.index, stand_ins.For(THPVariable_Unpack(tensor.ptr())));
    }
  }

  bool HoldsData(Place place) const {
    const auto inner = std::ranges::find(inners, static_cast<size_t>(place.item), &Inner::index);
    return inner == inners.end() || inner->holds_data;
  }

  const py::function& open;
  MetaStandIns& stand_ins;
  Operands operands = {};
  std::vector<Inner> inners = {};
};

class SchemaChecker {
 public:
  // `open` maps a tensor of a subclass to {path: (tensor, whether it holds the data)}.
  SchemaChecker(const c10::FunctionSchema& schema, bool composite, py::function open)
      : contract_(Contract::OfOperator(schema)),
        all_writable_(contract_),
        builtin_(IsBuiltinOperator(schema.name())),
        // Inference mode shows composite operators whole, and dropout or `to` may do nothing.
        lenient_(builtin_ && composite),
        may_return_input_(lenient_ || contract_.any_alias || schema.name() == "aten::lift_fresh"),
        open_(std::move(open)) {
    for (const c10::Argument& argument : schema.arguments()) names_.emplace_back(argument.name());
    for (Annotation& annotation : all_writable_.arguments) annotation.writable = true;
  }

  // What `op` returns, and a list of SchemaEvent.
  py::tuple Call(py::handle op, const py::tuple& args, const py::dict& kwargs) const {
    MetaStandIns stand_ins;
    PythonOperands arguments{open_, stand_ins}, results{open_, stand_ins};
    Values given, returned;
    for (size_t i = 0; i < names_.size(); ++i) {
      given.push_back(i < args.size() ? PyTuple_GET_ITEM(args.ptr(), i)
                                      : PyDict_GetItem(kwargs.ptr(), names_[i].ptr()));
      if (given.back()) arguments.Add(given.back(), i);
    }
    // A subclass has its own idea of a view.
    const bool only_views = contract_.only_views && arguments.inners.empty();
    CallCheck check(arguments.operands, only_views ? &contract_ : nullptr);

    const auto output =
        py::reinterpret_steal<py::object>(PyObject_Call(op.ptr(), args.ptr(), kwargs.ptr()));
    if (!output) throw py::error_already_set();

    const size_t count = contract_.results.size();
    if (count == 1) returned.push_back(output);
    if (count > 1 && PyTuple_Check(output.ptr())) {
      for (size_t j = 0; j < std::min(count, py::len(output)); ++j) {
        returned.push_back(PyTuple_GET_ITEM(output.ptr(), j));
      }
    }
    for (size_t j = 0; j < returned.size(); ++j) results.Add(returned[j], j);
    arguments.Reopen(check);

    std::set<SchemaEvent> events;
    const Effects effects = check.Finish(contract_, results.operands);
    AddWrites(check, effects, events);
    AddAliases(effects, arguments, results, events);
    AddEmptyViews(arguments.operands, results.operands, events);
    AddReturnedInputs(given, returned, events);
    return py::make_tuple(output, std::vector(events.begin(), events.end()));
  }

 private:
  using Values = c10::SmallVector<py::handle, 8>;

  void AddWrites(const CallCheck& check, const Effects& effects,
                 std::set<SchemaEvent>& events) const {
    const auto add = [&](const Write& write) {
      if (write.change == Change::kValues || write.change == Change::kMetadata) {
        events.emplace(write.argument.position, kAfterAllResults,
                       write.declared ? kDeclaredWrite : kUndeclaredWrite);
      }
    };
    std::ranges::for_each(effects.writes, add);
    if (effects.unchecked.empty()) return;
    // In x.add_(x) the second argument changes with the first. That is no fault, and is recorded.
    for (const Write& write : check.Finish(all_writable_, {}).writes) {
      if (std::ranges::count(effects.unchecked, write.argument) > 0) add(write);
    }
  }

  void AddAliases(const Effects& effects, const PythonOperands& arguments,
                  const PythonOperands& results, std::set<SchemaEvent>& events) const {
    if (contract_.any_alias) return;
    for (const Alias& alias : effects.aliases) {
      const PythonOperands& sources = alias.source_is_result ? results : arguments;
      if (!results.HoldsData(alias.result) || !sources.HoldsData(alias.source)) continue;
      const int32_t source = alias.source.position, result = alias.result.position;
      const bool allowed = alias.declared || lenient_;
      if (!alias.source_is_result) {
        events.emplace(source, result, allowed ? kDeclaredAlias : kUndeclaredAlias);
      } else if (!allowed && !(builtin_ && source == result)) {
        // Some of ATen's kernels cut the tensors of one list out of one buffer.
        events.emplace(names_.size() + source, result, kResultsAlias);
      }
    }
  }

  // A view without elements shares no memory, and torch's mode records it all the same.
  void AddEmptyViews(const Operands& arguments, const Operands& results,
                     std::set<SchemaEvent>& events) const {
    for (const Operand& result : results) {
      for (const Operand& argument : arguments) {
        const int32_t i = argument.place.position, j = result.place.position;
        if (contract_.results[j].MayAlias(contract_.arguments[i]) && result.tensor.has_storage() &&
            argument.tensor.has_storage() && result.tensor.is_alias_of(argument.tensor)) {
          events.emplace(i, j, kDeclaredAlias);
        }
      }
    }
  }

  // Autograd sets the history of a result, so only an argument that is written may be one.
  void AddReturnedInputs(const Values& given, const Values& returned,
                         std::set<SchemaEvent>& events) const {
    for (size_t j = 0; j < returned.size(); ++j) {
      bool written = false;
      c10::SmallVector<size_t, 2> sources;
      for (size_t i = 0; i < given.size(); ++i) {
        if (!given[i].is(returned[j]) || !THPVariable_Check(given[i].ptr())) continue;
        sources.push_back(i);
        written |= contract_.arguments[i].writable;
      }
      for (const size_t i : sources) {
        if (written) events.emplace(i, j, kDeclaredAlias);  // Also one without elements.
        if (!written && !may_return_input_) events.emplace(i, j, kReturnedInput);
      }
    }
  }

  Contract contract_, all_writable_;
  bool builtin_, lenient_, may_return_input_;
  py::function open_;
  std::vector<py::str> names_;
};

}  // namespace

void BindSchema(py::module_& m) {
  py::class_<SchemaChecker>(m, "SchemaChecker")
      .def(py::init<const c10::FunctionSchema&, bool, py::function>())
      .def("call", &SchemaChecker::Call);

  py::class_<Annotation>(m, "Annotation")
      .def_readonly("writable", &Annotation::writable)
      .def("may_alias", &Annotation::MayAlias);

  py::class_<Contract>(m, "Contract")
      .def_static("of_schema", &Contract::OfSchema)
      .def_static("of_operator", &Contract::OfOperator)
      .def_readonly("arguments", &Contract::arguments)
      .def_readonly("results", &Contract::results)
      .def_readonly("any_alias", &Contract::any_alias);
}

}  // namespace opvet
