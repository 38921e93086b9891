// The tensors among a call's arguments or results, each with its place in the signature.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <cstdint>

namespace c10 {
struct IValue;
}

namespace opvet {

struct Place {
  static constexpr int32_t kWhole = -1;

  int32_t position = 0;   // Which argument or result.
  int32_t item = kWhole;  // Which element, when that is a list or a tuple.

  bool operator==(const Place&) const = default;
};

struct Operand {
  Place place;
  at::Tensor tensor;
};

using Operands = c10::SmallVector<Operand, 4>;

// Looks into lists, tuples and dictionaries, and leaves out None and undefined tensors.
Operands OperandsOf(c10::ArrayRef<const c10::IValue> values);

// One position for each tensor.
Operands OperandsOf(c10::ArrayRef<at::Tensor> tensors);

}  // namespace opvet
