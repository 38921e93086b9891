#include "csrc/contract/operands.h"

#include <ATen/core/ivalue.h>

namespace opvet {
namespace {

void Append(const c10::IValue& value, Place place, Operands& operands) {
  // In nested containers, the outermost index names the item.
  int32_t index = 0;
  const auto append_item = [&](const c10::IValue& item) {
    Append(item, {place.position, place.item == Place::kWhole ? index++ : place.item}, operands);
  };
  if (value.isTensor()) {
    if (value.toTensor().defined()) operands.push_back({place, value.toTensor()});
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) append_item(item);
  } else if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) append_item(item);
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) append_item(entry.value());
  }
}

}  // namespace

Operands OperandsOf(c10::ArrayRef<const c10::IValue> values) {
  Operands operands;
  int32_t position = 0;
  for (const c10::IValue& value : values) Append(value, {position++}, operands);
  return operands;
}

Operands OperandsOf(c10::ArrayRef<at::Tensor> tensors) {
  Operands operands;
  int32_t position = 0;
  for (const at::Tensor& tensor : tensors) operands.push_back({{position++}, tensor});
  return operands;
}

}  // namespace opvet
