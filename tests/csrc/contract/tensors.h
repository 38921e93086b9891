// Small tensors for the tests of the contract and the observer.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>

#include <cmath>

namespace opvet::testing {

inline at::Tensor Matrix(int64_t rows = 4, int64_t columns = 6) {
  return at::arange(1, rows * columns + 1, at::kFloat).view({rows, columns});
}

// The least write there is: one ulp of the first element, with no operator and no new version.
inline void Nudge(const at::Tensor& t) {
  float& first = *t.data_ptr<float>();
  first = std::nextafter(first, INFINITY);
}

}  // namespace opvet::testing
