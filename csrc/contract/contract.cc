#include "csrc/contract/contract.h"

#include <ATen/core/function_schema.h>

#include <algorithm>
#include <cstring>

namespace opvet {
namespace {

using std::string_view;

constexpr string_view kBuiltinNamespaces[] = {
    "aten",         "prim",     "prims", "profiler", "quantized",        "_quantized",
    "quantization", "sparse",   "mkl",   "mkldnn",   "mkldnn_prepacked", "onednn",
    "inductor",     "_dtensor", "fsdp",
};

// Collectives write their buffers and return them. Some annotate nothing, and the writes of others
// land in a later call, such as wait_tensor.
constexpr string_view kCollectiveNamespaces[] = {
    "c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd", "symm_mem",
};

// PyTorch's operators that write an argument which their schema calls read-only.
struct HiddenWrite {
  string_view op;
  string_view argument_prefix;
};
constexpr HiddenWrite kHiddenWrites[] = {
    {"aten::batch_norm", "running_"},
    {"aten::instance_norm", "running_"},
    {"aten::_batch_norm_impl_index", "running_"},
    {"aten::native_batch_norm", "running_"},
    {"aten::cudnn_batch_norm", "running_"},
    {"aten::miopen_batch_norm", "running_"},
    {"aten::batch_norm_update_stats", "running_"},
    {"aten::batch_norm_gather_stats", "running_"},
    {"aten::batch_norm_gather_stats_with_counts", "running_"},
    {"aten::mkldnn_rnn_layer_backward", "workspace"},
    {"aten::_cudnn_rnn", "dropout_state"},
    {"aten::_cudnn_rnn_backward", "dropout_state"},
    {"aten::_cudnn_rnn_backward", "reserve"},
    {"aten::_cudnn_rnn_flatten_weight", "weight_arr"},
};

// PyTorch's operators that return an argument's memory under a schema that promises fresh memory.
constexpr string_view kHiddenAliases[] = {
    "aten::_unsafe_view",
    "aten::unsafe_split",
    "aten::unsafe_split_with_sizes",
    "aten::lift",
    "aten::dequantize",
    "aten::_cudnn_rnn",
    "aten::_cudnn_rnn_flatten_weight",
    "inductor::_alloc_from_pool",
    "inductor::_reinterpret_tensor",
};

string_view NamespaceOf(string_view name) { return name.substr(0, name.find("::")); }

void Merge(const c10::AliasInfo& info, Annotation& annotation) {
  annotation.writable |= info.isWrite();
  for (const auto* sets : {&info.beforeSets(), &info.afterSets()}) {
    for (const c10::Symbol set : *sets) annotation.alias_sets.push_back(c10::unique_t{set});
  }
  // In `Tensor(a!)[]` the annotation sits on the element type.
  for (const c10::AliasInfo& contained : info.containedTypes()) Merge(contained, annotation);
}

std::vector<Annotation> AnnotationsOf(const std::vector<c10::Argument>& arguments) {
  std::vector<Annotation> annotations(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (const c10::AliasInfo* info = arguments[i].alias_info()) Merge(*info, annotations[i]);
  }
  return annotations;
}

// A VariableVersion is one pointer to the shared counter, and offers no comparison. Inference
// tensors have none, so they all count as one family: nothing can be proved about them.
uintptr_t VersionCounterOf(const at::Tensor& tensor) {
  const c10::VariableVersion& version = tensor.unsafeGetTensorImpl()->version_counter();
  uintptr_t address = 0;
  static_assert(sizeof(version) == sizeof(address));
  std::memcpy(&address, static_cast<const void*>(&version), sizeof(address));
  return address;
}

}  // namespace

bool Annotation::MayAlias(const Annotation& other) const {
  return std::ranges::find_first_of(alias_sets, other.alias_sets) != alias_sets.end();
}

Contract Contract::OfSchema(const c10::FunctionSchema& schema) {
  return {.arguments = AnnotationsOf(schema.arguments()),
          .results = AnnotationsOf(schema.returns())};
}

Contract Contract::OfOperator(const c10::FunctionSchema& schema) {
  Contract contract = OfSchema(schema);
  const string_view name = schema.name();
  const bool unannotated = IsCollective(name);
  contract.any_alias = unannotated || std::ranges::count(kHiddenAliases, name) > 0;
  for (size_t i = 0; i < contract.arguments.size(); ++i) {
    const auto is_listed = [&](const HiddenWrite& write) {
      return write.op == name && schema.arguments()[i].name().starts_with(write.argument_prefix);
    };
    contract.arguments[i].writable |= unannotated || std::ranges::any_of(kHiddenWrites, is_listed);
  }
  contract.shares_pieces = name.starts_with("aten::");
  const auto is_view = [](const Annotation& result) { return !result.alias_sets.empty(); };
  contract.only_views =
      name.starts_with("aten::") &&
      std::ranges::none_of(contract.arguments, &Annotation::writable) &&
      (name == "aten::_unsafe_view" || std::ranges::any_of(contract.results, is_view));
  return contract;
}

Contract Contract::OfAutograd(c10::ArrayRef<at::Tensor> arguments,
                              const std::vector<bool>& writable,
                              c10::ArrayRef<at::Tensor> results) {
  TORCH_CHECK_VALUE(writable.size() == arguments.size(), "expected a flag for each of ",
                    arguments.size(), " arguments, got ", writable.size());
  Contract contract;
  for (size_t i = 0; i < arguments.size(); ++i) {
    contract.arguments.push_back({writable[i], {VersionCounterOf(arguments[i])}});
  }
  for (const at::Tensor& result : results) {
    contract.results.push_back({false, {VersionCounterOf(result)}});
  }
  return contract;
}

bool IsBuiltinOperator(string_view name) {
  return std::ranges::count(kBuiltinNamespaces, NamespaceOf(name)) > 0 || IsCollective(name);
}

bool IsCollective(string_view name) {
  return std::ranges::count(kCollectiveNamespaces, NamespaceOf(name)) > 0;
}

bool SharesVersionCounter(const at::Tensor& a, const at::Tensor& b) {
  return VersionCounterOf(a) == VersionCounterOf(b);
}

}  // namespace opvet
