// Random strided views, and the plainest possible statement of what the kernels compute.

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <random>
#include <vector>

#include "csrc/kernels/byte_loop.h"
#include "csrc/kernels/lane_sums.h"

namespace opvet::kernels::testing {

using Random = std::mt19937_64;
using Ints = std::vector<int64_t>;

inline int64_t Between(Random& random, int64_t low, int64_t high) {
  return low + static_cast<int64_t>(random() % (high - low + 1));
}

struct View {
  // The byte offset of each byte of each element, in row-major order.
  Ints ByteOffsets() const {
    Ints offsets = {0};
    const auto append = [&](int64_t size, int64_t stride) {
      Ints longer;
      for (const int64_t offset : offsets) {
        for (int64_t i = 0; i < size; ++i) longer.push_back(offset + i * stride);
      }
      offsets = longer;
    };
    for (size_t d = 0; d < sizes.size(); ++d) append(sizes[d], strides[d] * element_size);
    append(element_size, 1);
    return offsets;
  }

  ViewLoop Loop() const { return LoopOverView(sizes, strides, element_size); }
  std::byte* data() { return memory.data() + misalignment; }

  Ints sizes, strides;
  int64_t element_size = 1;
  int64_t misalignment = 0;
  std::vector<std::byte> memory;  // Ends with the last element, for AddressSanitizer.
};

// Up to four dimensions, one of which may be long enough to make a long run or fill a block.
inline Ints RandomSizes(Random& random) {
  Ints sizes(Between(random, 0, 4));
  for (int64_t& size : sizes) size = Between(random, 1, 4);
  if (!sizes.empty()) sizes[random() % sizes.size()] = Between(random, 1, random() % 3 ? 40 : 600);
  return sizes;
}

// Dense, permuted, padded or stepped; if `may_overlap`, also expanded or with arbitrary strides.
inline View RandomView(Random& random, const Ints& sizes, int64_t element_size, bool may_overlap) {
  View view{sizes, Ints(sizes.size()), element_size, random() % 2 ? 0 : Between(random, 0, 15), {}};
  std::vector<size_t> order;
  for (size_t d = sizes.size(); d-- > 0;) order.push_back(d);
  if (random() % 2) std::shuffle(order.begin(), order.end(), random);
  int64_t stride = 1, span = 1;
  for (const size_t d : order) {
    if (random() % 4 == 0) stride += Between(random, 1, 8);
    view.strides[d] = may_overlap && random() % 4 == 0 ? Between(random, 0, 5) : stride;
    span += (sizes[d] - 1) * view.strides[d];
    stride *= sizes[d];
  }
  view.memory.resize(view.misalignment + span * element_size);
  for (std::byte& byte : view.memory) byte = static_cast<std::byte>(random());
  return view;
}

inline int64_t RandomElementSize(Random& random) { return 1 << Between(random, 0, 4); }

inline View RandomView(Random& random) {
  const Ints sizes = RandomSizes(random);
  return RandomView(random, sizes, RandomElementSize(random), /*may_overlap=*/true);
}

inline LaneSums ExpectedSums(const std::byte* data, const ViewLoop& loop) {
  LaneSums sums = {};
  for (int64_t p = 0; p < loop.bytes; ++p) {
    const auto byte = std::to_integer<uint64_t>(data[loop.At(p).of[0]]);
    sums[p / 4 % kLanes] += RowKey(p / kRowBytes) * (byte << (8 * (p % 4)));
  }
  return sums;
}

// Two views of one shape, whose elements differ in up to three bytes.
struct Pair {
  explicit Pair(Random& random) {
    const Ints sizes = RandomSizes(random);
    left = RandomView(random, sizes, RandomElementSize(random), /*may_overlap=*/true);
    right = random() % 3 ? RandomView(random, sizes, left.element_size, false) : left;
    const Ints from = left.ByteOffsets(), to = right.ByteOffsets();
    for (size_t i = 0; i < from.size(); ++i) right.data()[to[i]] = left.data()[from[i]];
    for (int64_t n = Between(random, 0, 3); n > 0; --n) {
      right.data()[to[random() % to.size()]] ^= std::byte{1} << random() % 8;
    }
    for (size_t i = from.size(); i-- > 0;) {
      if (left.data()[from[i]] != right.data()[to[i]]) expected = static_cast<int64_t>(i);
    }
  }

  PairLoop Loop(Order order = Order::kMemory) const {
    return LoopOverPair(left.sizes, left.strides, right.strides, left.element_size, order);
  }

  View left, right;
  int64_t expected = kNoDifference;  // The row-major offset of the first byte that differs.
};

}  // namespace opvet::kernels::testing
