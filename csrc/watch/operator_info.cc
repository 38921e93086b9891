#include "csrc/watch/operator_info.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <atomic>

namespace opvet {
namespace {

// Counts the operators that have been unregistered. A new schema can take the address of one.
constinit std::atomic<uint64_t> removals{0};

class RemovalCounter final : public c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle&) override {}
  void onOperatorDeregistered(const c10::OperatorHandle&) override { ++removals; }
};

std::shared_ptr<const OperatorInfo> Describe(const c10::OperatorHandle& op) {
  static const c10::RegistrationHandleRAII listener =
      c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<RemovalCounter>());

  const c10::FunctionSchema& schema = op.schema();
  if (schema.is_vararg() || schema.is_varret()) return nullptr;
  std::vector<std::string> names;
  for (const c10::Argument& argument : schema.arguments()) names.push_back(argument.name());
  const Contract contract = Contract::OfOperator(schema);
  return std::make_shared<const OperatorInfo>(OperatorInfo{
      .name = c10::toString(op.operator_name()),
      .schema = c10::toString(schema),
      .registration = op.debug(),
      .argument_names = std::move(names),
      .contract = contract,
      .builtin = IsBuiltinOperator(schema.name()),
      .composite = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd),
      .collective = IsCollective(schema.name()),
      .writes = std::ranges::any_of(contract.arguments, &Annotation::writable)});
}

std::string Subscript(int32_t index) {
  return index == Place::kWhole ? "" : "[" + std::to_string(index) + "]";
}

}  // namespace

std::string OperatorInfo::ArgumentName(Place place) const {
  return argument_names[place.position] + Subscript(place.item);
}

std::string OperatorInfo::ResultName(Place place) const {
  return "result" + (contract.results.size() == 1 ? "" : Subscript(place.position)) +
         Subscript(place.item);
}

const std::shared_ptr<const OperatorInfo>& OperatorInfoOf(const at::RecordFunction& record) {
  // A record hands out its schema only as a copy, but name() points into the schema itself, so
  // that address identifies the overload at no cost.
  struct Cache {
    ska::flat_hash_map<const char*, std::shared_ptr<const OperatorInfo>> by_name_address;
    uint64_t removals = 0;
    const std::shared_ptr<const OperatorInfo> none;
  };
  thread_local Cache cache;

  if (const uint64_t now = removals.load(); now != cache.removals) {
    cache.by_name_address.clear();
    cache.removals = now;
  }
  const auto found = cache.by_name_address.find(record.name());
  if (found != cache.by_name_address.end()) return found->second;

  const auto name = record.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op) return cache.none;
  return cache.by_name_address[record.name()] = Describe(*op);
}

}  // namespace opvet
