// What the observer needs to know of an operator, worked out once and cached.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "csrc/contract/contract.h"
#include "csrc/contract/operands.h"

namespace at {
struct RecordFunction;
}

namespace opvet {

struct OperatorInfo {
  std::string name;          // "aten::add.Tensor"
  std::string schema;        // As PyTorch prints it.
  std::string registration;  // The dispatcher's note on where the schema was registered.
  std::vector<std::string> argument_names;
  Contract contract;
  bool builtin;     // One of PyTorch's own.
  bool composite;   // Written in terms of other operators, which its schema need not account for.
  bool collective;  // Communicates between processes.
  bool writes;      // The contract lets it write some argument.

  // As a finding calls them: "others[1]", "result", "result[2]".
  std::string ArgumentName(Place place) const;
  std::string ResultName(Place place) const;
};

// Null when the record is of no dispatcher operator, or of one with a variadic schema.
// The reference holds until this thread's next call.
const std::shared_ptr<const OperatorInfo>& OperatorInfoOf(const at::RecordFunction& record);

}  // namespace opvet
