#include "csrc/kernels/byte_loop.h"

#include <algorithm>
#include <cstddef>

namespace opvet::kernels {
namespace {

// Adds a dimension outside the run, keeping those dimensions in rising order of `key`.
template <int N, typename Key>
void InsertSorted(ByteLoop<N>& loop, const typename ByteLoop<N>::Dim& dim, Key key) {
  int d = loop.rank++;
  for (; d > 1 && key(loop.dims[d - 1]) > key(dim); --d) loop.dims[d] = loop.dims[d - 1];
  loop.dims[d] = dim;
}

// Drops each dimension that `absorb(inner, outer)` folds into one further in, and counts the bytes.
template <int N, typename Absorb>
void Merge(ByteLoop<N>& loop, Absorb absorb) {
  int kept = 1;
  for (int d = 1; d < loop.rank; ++d) {
    int inner = 0;
    while (inner < kept && !absorb(loop.dims[inner], loop.dims[d])) ++inner;
    if (inner == kept) loop.dims[kept++] = loop.dims[d];
  }
  loop.rank = kept;
  loop.bytes = 1;
  for (int d = 0; d < kept; ++d) loop.bytes *= loop.dims[d].size;
}

}  // namespace

ViewLoop LoopOverView(std::span<const int64_t> sizes, std::span<const int64_t> strides,
                      int64_t element_size) {
  using Dim = ViewLoop::Dim;
  ViewLoop loop;
  loop.rank = 1;
  loop.dims[0] = {element_size, {1}};
  for (size_t d = sizes.size(); d-- > 0;) {
    if (sizes[d] == 1 || strides[d] == 0) continue;
    InsertSorted(loop, {sizes[d], {strides[d] * element_size}},
                 [](const Dim& dim) { return dim.stride[0]; });
  }
  // Copies of `inner` that start a whole number of its steps apart, and that touch or overlap,
  // cover the same bytes as one longer `inner`.
  Merge(loop, [](Dim& inner, const Dim& outer) {
    const int64_t steps = outer.stride[0] / inner.stride[0];
    if (steps > inner.size || steps * inner.stride[0] != outer.stride[0]) return false;
    inner.size += (outer.size - 1) * steps;
    return true;
  });
  return loop;
}

PairLoop LoopOverPair(std::span<const int64_t> sizes, std::span<const int64_t> left_strides,
                      std::span<const int64_t> right_strides, int64_t element_size, Order order) {
  using Dim = PairLoop::Dim;
  const auto key = [order](const Dim& dim) {
    if (order == Order::kRowMajor) return dim.stride[kRowMajor];
    return dim.stride[dim.stride[kLeft] != 0 ? kLeft : kRight];
  };
  PairLoop loop;
  loop.rank = 1;
  loop.dims[0] = {element_size, {1, 1, 1}};
  int64_t row_major = element_size;
  for (size_t d = sizes.size(); d-- > 0; row_major *= sizes[d]) {
    if (sizes[d] == 1 || (left_strides[d] == 0 && right_strides[d] == 0)) continue;
    InsertSorted(
        loop,
        {sizes[d], {left_strides[d] * element_size, right_strides[d] * element_size, row_major}},
        key);
  }
  Merge(loop, [](Dim& inner, const Dim& outer) {
    for (const PairOperand n : {kLeft, kRight, kRowMajor}) {
      if (outer.stride[n] != inner.stride[n] * inner.size) return false;
    }
    inner.size *= outer.size;
    return true;
  });
  return loop;
}

}  // namespace opvet::kernels
