// The memory behind a tensor of any kind: strided, sparse or nested.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "csrc/contract/region.h"

namespace opvet {

// The strided tensors that hold `tensor`'s data: itself, or the indices and values of a sparse one.
// Empty when there is no memory to look at: meta, fake and zero tensors, the wrappers of
// torch.func, Python wrapper subclasses and opaque layouts such as oneDNN's.
using Pieces = c10::SmallVector<at::Tensor, 1>;
Pieces PiecesOf(const at::Tensor& tensor);

class Footprint {
 public:
  Footprint() = default;
  explicit Footprint(const Pieces& pieces);
  explicit Footprint(const at::Tensor& tensor) : Footprint(PiecesOf(tensor)) {}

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
