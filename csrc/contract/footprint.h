// The memory behind a tensor of any kind: strided, sparse or nested.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "csrc/contract/region.h"

namespace opvet {

// False for a sparse or nested tensor.
inline bool IsStrided(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  constexpr c10::DispatchKeySet kComposed({Sparse, SparseCsr, NestedTensor});
  return !tensor.key_set().has_any(kComposed);
}

// The strided tensors that hold `tensor`'s data: itself, or the indices and values of a sparse one.
// Empty when there is no memory to look at: meta, fake and zero tensors, the wrappers of
// torch.func, Python wrapper subclasses and opaque layouts such as oneDNN's.
using Pieces = c10::SmallVector<at::Tensor, 1>;
Pieces PiecesOf(const at::Tensor& tensor);

// PiecesOf without a new reference to a strided tensor, which must therefore outlive this.
class BorrowedPieces {
 public:
  explicit BorrowedPieces(const at::Tensor& tensor);
  BorrowedPieces(const BorrowedPieces&) = delete;

  c10::ArrayRef<at::Tensor> operator*() const { return view_; }

 private:
  Pieces owned_;
  c10::ArrayRef<at::Tensor> view_;
};

class Footprint {
 public:
  Footprint() = default;
  explicit Footprint(c10::ArrayRef<at::Tensor> pieces);
  explicit Footprint(const at::Tensor& tensor) : Footprint(*BorrowedPieces(tensor)) {}

  // False when the tensor's memory could not be found, so that nothing can be said about it.
  bool known() const { return !regions_.empty(); }

  // As the methods of Region, over all pieces.
  bool InsideStorage() const;
  bool SharesStorage(const Footprint& other) const;
  bool MayShareElements(const Footprint& other) const;
  bool SameView(const Footprint& other) const;

 private:
  c10::SmallVector<Region, 1> regions_;
};

}  // namespace opvet
