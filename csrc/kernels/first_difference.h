#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace opvet {

// The row-major index of the first element whose raw bytes differ between `a` and `b`.
//
// Both are strided, with any strides and alignment, and lie within their storages. Unequal sizes,
// element sizes or devices throw c10::ValueError. On the CPU this calls no operator; on another
// device it waits for the current stream.
std::optional<int64_t> FirstDifference(const at::Tensor& a, const at::Tensor& b);

// What FirstDifference does on a device that has no kernel here. It works on any device.
std::optional<int64_t> FirstDifferenceThroughAten(const at::Tensor& a, const at::Tensor& b);

}  // namespace opvet
