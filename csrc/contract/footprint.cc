// Keeps the sparse headers from pulling in every ATen operator.
#define AT_PER_OPERATOR_HEADERS

#include "csrc/contract/footprint.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include <algorithm>

namespace opvet {
namespace {

using c10::DispatchKey;

bool HasMemory(const c10::TensorImpl& impl) {
  const c10::DispatchKeySet keys = impl.key_set();
  if (keys.has(DispatchKey::ZeroTensor) || keys.has(DispatchKey::Functionalize) ||
      keys.has(DispatchKey::Batched) || keys.has(DispatchKey::FuncTorchBatched) ||
      keys.has(DispatchKey::FuncTorchGradWrapper) || impl.has_symbolic_sizes_strides() ||
      !impl.unsafe_storage()) {
    return false;
  }
  const c10::DataPtr& data =
      impl.unsafe_storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  // A wrapper subclass has a storage of the right size with nothing behind it.
  return !data.device().is_meta() && (data.get() != nullptr || !keys.has(DispatchKey::Python));
}

void AppendPieces(const at::Tensor& tensor, Pieces& pieces) {
  if (!tensor.defined()) return;
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  const c10::DispatchKeySet keys = impl->key_set();
  // Python subclasses can claim any layout, so only the C++ type says what an impl holds.
  if (keys.has(DispatchKey::Sparse)) {
    if (const auto* sparse = dynamic_cast<const at::SparseTensorImpl*>(impl)) {
      AppendPieces(sparse->indices(), pieces);
      AppendPieces(sparse->values(), pieces);
    }
  } else if (keys.has(DispatchKey::SparseCsr)) {
    if (const auto* sparse = dynamic_cast<const at::SparseCsrTensorImpl*>(impl)) {
      AppendPieces(sparse->compressed_indices(), pieces);
      AppendPieces(sparse->plain_indices(), pieces);
      AppendPieces(sparse->values(), pieces);
    }
  } else if (keys.has(DispatchKey::NestedTensor)) {
    if (const auto* nested = dynamic_cast<const at::native::NestedTensorImpl*>(impl)) {
      AppendPieces(nested->get_unsafe_storage_as_tensor(), pieces);
    }
  } else if (HasMemory(*impl)) {
    pieces.push_back(tensor);
  }
}

template <auto relation>
bool AnyPair(c10::ArrayRef<Region> left, c10::ArrayRef<Region> right) {
  for (const Region& a : left) {
    for (const Region& b : right) {
      if ((a.*relation)(b)) return true;
    }
  }
  return false;
}

}  // namespace

Pieces PiecesOf(const at::Tensor& tensor) {
  Pieces pieces;
  AppendPieces(tensor, pieces);
  return pieces;
}

BorrowedPieces::BorrowedPieces(const at::Tensor& tensor) {
  if (!tensor.defined()) return;
  if (!IsStrided(tensor)) {
    AppendPieces(tensor, owned_);
    view_ = owned_;
  } else if (HasMemory(*tensor.unsafeGetTensorImpl())) {
    view_ = tensor;
  }
}

Footprint::Footprint(c10::ArrayRef<at::Tensor> pieces) {
  for (const at::Tensor& piece : pieces) regions_.emplace_back(piece);
}

bool Footprint::InsideStorage() const {
  return std::ranges::all_of(regions_, &Region::InsideStorage);
}

bool Footprint::SharesStorage(const Footprint& other) const {
  return AnyPair<&Region::SharesStorage>(regions_, other.regions_);
}

bool Footprint::MayShareElements(const Footprint& other) const {
  return AnyPair<&Region::MayShareElements>(regions_, other.regions_);
}

bool Footprint::SameView(const Footprint& other) const {
  return std::ranges::equal(regions_, other.regions_, &Region::SameView);
}

}  // namespace opvet
