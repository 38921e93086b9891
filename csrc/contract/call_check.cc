#include "csrc/contract/call_check.h"

#include <ATen/record_function.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "csrc/contract/capture.h"

namespace opvet {
namespace {

// Device fingerprints allocate and compare through ATen. No observer, dispatch mode, tracer or
// torch.func transform is meant to see those calls.
class Unobserved {
 public:
  Unobserved() : keys_(c10::default_included_set, c10::default_excluded_set) {}

 private:
  at::DisableRecordFunctionGuard observers_;
  c10::impl::ForceDispatchKeyGuard keys_;
};

Fingerprint FingerprintOf(const at::Tensor& piece) {
  if (piece.is_cpu()) return Fingerprint::Of(piece);
  const Unobserved quiet;
  return Fingerprint::Of(piece);
}

bool Unchanged(const at::Tensor& piece, const Fingerprint& before) {
  if (piece.is_cpu()) return Fingerprint::Of(piece) == before;
  const Unobserved quiet;
  return Fingerprint::Of(piece) == before;
}

// Zero for anything but one block of host memory.
size_t DenseBytesOnHost(c10::ArrayRef<at::Tensor> pieces) {
  if (pieces.size() != 1 || !pieces[0].is_cpu() || !pieces[0].is_non_overlapping_and_dense()) {
    return 0;
  }
  return pieces[0].numel() * pieces[0].element_size();
}

bool InCapture(c10::ArrayRef<at::Tensor> pieces) {
  return !pieces.empty() && pieces[0].is_cuda() && IsCapturing(pieces[0].device());
}

const Annotation& At(const std::vector<Annotation>& annotations, const Operand& operand) {
  TORCH_CHECK_INDEX(static_cast<size_t>(operand.place.position) < annotations.size(),
                    "the contract names ", annotations.size(), " values, the call has more");
  return annotations[operand.place.position];
}

}  // namespace

bool Effects::Violates() const {
  return std::ranges::any_of(writes, &Write::violates) ||
         std::ranges::any_of(aliases, &Alias::violates);
}

CallCheck::CallCheck(Operands arguments, const Contract* skip_writable_of)
    : arguments_(std::move(arguments)),
      only_views_(skip_writable_of && skip_writable_of->only_views) {
  for (const Operand& argument : arguments_) {
    const BorrowedPieces pieces(argument.tensor);
    State& state = before_.emplace_back(*pieces);
    const bool skip = skip_writable_of && At(skip_writable_of->arguments, argument).writable;
    if (skip || only_views_ || !state.footprint.InsideStorage() || InCapture(*pieces)) continue;
    if (const size_t bytes = DenseBytesOnHost(*pieces); 0 < bytes && bytes <= kMostCopiedBytes) {
      const auto* data = static_cast<const std::byte*>((*pieces)[0].const_data_ptr());
      state.copy.append(data, data + bytes);
      continue;
    }
    for (const at::Tensor& piece : *pieces) state.fingerprints.push_back(FingerprintOf(piece));
  }
}

Effects CallCheck::Finish(const Contract& contract, const Operands& results,
                          Verdicts verdicts) const {
  Footprints after;
  for (const Operand& argument : arguments_) after.emplace_back(argument.tensor);

  Effects effects;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    const Place place = arguments_[i].place;
    const bool writable = At(contract.arguments, arguments_[i]).writable;
    const BorrowedPieces borrowed(arguments_[i].tensor);
    const c10::ArrayRef<at::Tensor> pieces = *borrowed;
    const auto& fingerprints = before_[i].fingerprints;
    std::optional<Change> change = ChangeOfView(i, pieces, after[i]);
    if (change) {
      // The values cannot be compared, or need not be.
    } else if (const auto& copy = before_[i].copy; !copy.empty()) {
      const bool same = std::memcmp(copy.data(), pieces[0].const_data_ptr(), copy.size()) == 0;
      change = same ? Change::kNone : Change::kValues;
    } else if (verdicts == Verdicts::kWait ||
               std::ranges::all_of(fingerprints, &Fingerprint::on_host)) {
      change =
          std::ranges::equal(pieces, fingerprints, Unchanged) ? Change::kNone : Change::kValues;
    } else if (writable || OverlapsWritable(i, contract, after)) {
      change = Change::kUnmeasured;
    } else {
      for (size_t p = 0; p < pieces.size(); ++p) {
        if (fingerprints[p].on_host()) continue;  // It has no elements.
        effects.pending.push_back(
            {place, pieces[p].device(), fingerprints[p], FingerprintOf(pieces[p])});
      }
      continue;
    }

    if (writable) {
      effects.writes.push_back({place, *change, /*declared=*/true, after[i]});
    } else if (change == Change::kNone) {
      continue;
    } else if (change == Change::kUnmeasured || OverlapsWritable(i, contract, after)) {
      effects.unchecked.push_back(place);
    } else {
      effects.writes.push_back({place, *change, /*declared=*/false, before_[i].footprint});
    }
  }
  FindAliases(contract, after, results, effects);
  return effects;
}

std::optional<Change> CallCheck::ChangeOfView(size_t index, c10::ArrayRef<at::Tensor> pieces,
                                              const Footprint& after) const {
  const State& before = before_[index];
  if (!before.footprint.known() || !after.known()) return Change::kUnmeasured;
  if (!before.footprint.SameView(after)) return Change::kMetadata;
  if (only_views_) return Change::kNone;
  if ((before.fingerprints.empty() && before.copy.empty()) || InCapture(pieces)) {
    return Change::kUnmeasured;
  }
  if (!after.InsideStorage()) return Change::kMetadata;  // The call freed or shrank the storage.
  return std::nullopt;
}

// In x.add_(x) the second argument changes too, and that is the caller's doing.
bool CallCheck::OverlapsWritable(size_t index, const Contract& contract,
                                 const Footprints& after) const {
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (At(contract.arguments, arguments_[i]).writable &&
        (arguments_[i].tensor.is_same(arguments_[index].tensor) ||
         before_[i].footprint.MayShareElements(before_[index].footprint) ||
         after[i].MayShareElements(after[index]))) {
      return true;
    }
  }
  return false;
}

void CallCheck::FindAliases(const Contract& contract, const Footprints& after,
                            const Operands& results, Effects& effects) const {
  Footprints footprints;
  for (size_t r = 0; r < results.size(); ++r) {
    const Operand& result = results[r];
    const Footprint& footprint = footprints.emplace_back(result.tensor);
    const Annotation& annotation = At(contract.results, result);
    const auto add = [&](const Operand& source, bool source_is_result, bool declared) {
      const bool composed = !IsStrided(result.tensor) || !IsStrided(source.tensor);
      effects.aliases.push_back(
          {result.place, source.place, source_is_result,
           declared || contract.any_alias || (composed && contract.shares_pieces),
           SharesVersionCounter(result.tensor, source.tensor), footprint});
    };

    c10::SmallVector<size_t, 2> sources;
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (footprint.SharesStorage(after[i])) sources.push_back(i);
    }
    // A result that may alias an argument also aliases whatever shares that argument's storage.
    const bool borrowed = std::ranges::any_of(sources, [&](size_t i) {
      return annotation.MayAlias(At(contract.arguments, arguments_[i]));
    });
    for (const size_t i : sources) add(arguments_[i], /*source_is_result=*/false, borrowed);

    // Views of one argument were judged against it above, and unbind has thousands of them.
    if (!sources.empty()) continue;
    std::optional<size_t> sibling;
    bool declared = false;
    for (size_t s = 0; s < r && !declared; ++s) {
      if (!footprint.SharesStorage(footprints[s])) continue;
      declared = annotation.MayAlias(At(contract.results, results[s]));
      if (declared || !sibling) sibling = s;
    }
    if (sibling) add(results[*sibling], /*source_is_result=*/true, declared);
  }
}

}  // namespace opvet
