// Where a strided tensor's elements lie in memory, as plain numbers that outlive the tensor.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/SmallVector.h>

#include <cstdint>

namespace opvet {

class Region {
 public:
  // `tensor` is strided and has a storage; see PiecesOf.
  explicit Region(const at::TensorBase& tensor);

  // False once the storage has been freed or shrunk under the view, as FSDP does.
  bool InsideStorage() const { return empty() || end_ <= storage_end_; }

  // Whether both lie in one allocation. Addresses decide, not storage objects, because
  // torch.from_numpy(x.numpy()) has a storage object of its own. An empty tensor shares nothing.
  bool SharesStorage(const Region& other) const;

  // False only when no byte can belong to both. Besides disjoint ranges it tells apart the
  // interleaved views that kernels are given in practice, such as x[:, :4] and x[:, 4:].
  bool MayShareElements(const Region& other) const;

  // Same storage object, dtype, sizes, strides, offset and lazy bits. Addresses are left out: the
  // first write to copy-on-write memory moves it, and so does growing the storage.
  bool SameView(const Region& other) const;

  bool empty() const { return begin_ == end_; }

 private:
  struct Dimension {
    int64_t size;
    int64_t stride;  // In bytes.
    bool operator==(const Dimension&) const = default;
  };

  // The width of the window, in each period of `pitch` bytes, that holds all the elements.
  int64_t WidthModulo(int64_t pitch) const;
  bool InterleavesWith(const Region& other, int64_t pitch) const;

  c10::SmallVector<Dimension, 5> dimensions_;
  const void* storage_identity_;
  uintptr_t storage_begin_, storage_end_, begin_, end_;
  int64_t element_size_;
  c10::Device device_;
  c10::ScalarType dtype_;
  bool conjugated_, negated_, copy_on_write_;
};

}  // namespace opvet
