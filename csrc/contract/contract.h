// What a call is allowed to do: which arguments it may write, and what its results may alias.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <string_view>
#include <vector>

namespace c10 {
struct FunctionSchema;
}

namespace opvet {

// One argument or result. All tensors of a list share their list's annotation.
struct Annotation {
  bool writable = false;
  // Two tensors may share memory when they have an alias set in common, as in `Tensor(a)`.
  c10::SmallVector<uintptr_t, 2> alias_sets;

  bool MayAlias(const Annotation& other) const;
};

struct Contract {
  std::vector<Annotation> arguments;
  std::vector<Annotation> results;
  // True for the ATen operators that are known to alias behind their schema's back.
  bool any_alias = false;
  // True for ATen, whose sparse and nested tensors adopt the indices and values that they are made
  // from. Its schemas do not annotate that.
  bool shares_pieces = false;
  // True for ATen's views, which touch no element. Reading `x` twice for each `x[i]` would make a
  // loop over its rows quadratic.
  bool only_views = false;

  // What the schema says, no more.
  static Contract OfSchema(const c10::FunctionSchema& schema);

  // What the schema says, and what PyTorch's own operators are known to do besides.
  static Contract OfOperator(const c10::FunctionSchema& schema);

  // For an autograd.Function or a plain callable, which has no schema. The arguments flagged in
  // `writable` may be written. Tensors may alias where autograd knows that they do, which is when
  // they share a version counter: a view or a detach does, `.data` or a raw pointer does not.
  static Contract OfAutograd(c10::ArrayRef<at::Tensor> arguments, const std::vector<bool>& writable,
                             c10::ArrayRef<at::Tensor> results);
};

// Whether a name such as "aten::add" lies in one of the namespaces that PyTorch itself fills.
bool IsBuiltinOperator(std::string_view name);

// Whether the operator is one of PyTorch's that communicate between processes, or wait for that.
bool IsCollective(std::string_view name);

// Whether a write to one tensor moves the version counter of the other.
bool SharesVersionCounter(const at::Tensor& a, const at::Tensor& b);

}  // namespace opvet
