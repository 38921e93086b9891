#include "csrc/kernels/host_scan.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace opvet::kernels {
namespace {

// From this length on a run is worth a call of its own; shorter ones are handled in bulk.
constexpr int64_t kLongRun = 4096;
// Bytes that are read twice are taken in blocks that stay in the first-level cache.
constexpr int64_t kBlockBytes = 16384;
static_assert(kLongRun <= kBlockBytes);

template <int N>
bool HasLongRuns(const ByteLoop<N>& loop) {
  return loop.rank == 1 || loop.run() >= kLongRun;
}

// Short runs are not cut: each goes to the share in which it starts.
int64_t RunsBefore(int64_t position, int64_t run) { return (position + run - 1) / run; }

// Passes the size of a single element as a constant, so that memcpy and memcmp become plain loads.
template <typename Body>
void WithRunSize(int64_t run, Body body) {
  switch (run) {
    case 1:
      return body(std::integral_constant<int64_t, 1>());
    case 2:
      return body(std::integral_constant<int64_t, 2>());
    case 4:
      return body(std::integral_constant<int64_t, 4>());
    case 8:
      return body(std::integral_constant<int64_t, 8>());
    case 16:
      return body(std::integral_constant<int64_t, 16>());
    default:
      return body(run);
  }
}

// Zeros add nothing, so the rest of the row can be added by another call.
void AddPartOfRow(const RowKernel& kernel, const std::byte* bytes, int64_t position, int64_t size,
                  LaneSums& sums) {
  std::byte row[kRowBytes] = {};
  std::memcpy(row + position % kRowBytes, bytes, size);
  kernel.add(row, position / kRowBytes, 1, sums);
}

template <typename RunSize>
void AddShortRuns(const RowKernel& kernel, const std::byte* data, const ViewLoop& loop, RunSize run,
                  int64_t first_run, int64_t last_run, LaneSums& sums) {
  alignas(kRowBytes) std::byte block[kBlockBytes];
  const int64_t capacity = kBlockBytes / run;
  int64_t position = first_run * run;
  int64_t held = 0;
  ForEachLine(loop, 1, first_run, last_run, [&](const Offsets<1>& at, int64_t count) {
    const int64_t stride = loop.dims[1].stride[0];
    for (int64_t done = 0; done < count;) {
      const int64_t taken = std::min(count - done, capacity - held);
      const std::byte* from = data + at.of[0] + done * stride;
      std::byte* to = block + held * run;
#pragma GCC unroll 4
      for (int64_t i = 0; i < taken; ++i) std::memcpy(to + i * run, from + i * stride, run);
      done += taken;
      held += taken;
      if (held == capacity) {
        AddBytes(kernel, block, position, held * run, sums);
        position += held * run;
        held = 0;
      }
    }
  });
  AddBytes(kernel, block, position, held * run, sums);
}

// The index of the first byte that differs, or `size`. The C library's memcmp picks its own SIMD.
int64_t Mismatch(const std::byte* left, const std::byte* right, int64_t size) {
  for (int64_t at = 0; at < size; at += kBlockBytes) {
    const int64_t length = std::min(kBlockBytes, size - at);
    if (std::memcmp(left + at, right + at, length) != 0) {
      return std::mismatch(left + at, left + at + length, right + at).first - left;
    }
  }
  return size;
}

// The index of the first of `count` runs along `dim` that differs, or `count`.
template <typename RunSize>
int64_t MismatchedRun(const std::byte* left, const std::byte* right, const PairLoop::Dim& dim,
                      RunSize run, int64_t count) {
  const int64_t left_stride = dim.stride[kLeft], right_stride = dim.stride[kRight];
  if (left_stride == run && right_stride == run) return Mismatch(left, right, count * run) / run;
  int64_t i = 0;
  while (i < count && std::memcmp(left + i * left_stride, right + i * right_stride, run) == 0) ++i;
  return i;
}

}  // namespace

void AddBytes(const RowKernel& kernel, const std::byte* bytes, int64_t position, int64_t size,
              LaneSums& sums) {
  const int64_t head = std::min(size, -position & (kRowBytes - 1));
  const int64_t rows = (size - head) / kRowBytes;
  const int64_t tail = head + rows * kRowBytes;
  if (head > 0) AddPartOfRow(kernel, bytes, position, head, sums);
  if (rows > 0) kernel.add(bytes + head, (position + head) / kRowBytes, rows, sums);
  if (tail < size) AddPartOfRow(kernel, bytes + tail, position + tail, size - tail, sums);
}

void AddShare(const RowKernel& kernel, const std::byte* data, const ViewLoop& loop, int64_t begin,
              int64_t end, LaneSums& sums) {
  if (HasLongRuns(loop)) {
    int64_t position = begin;
    ForEachLine(loop, 0, begin, end, [&](const Offsets<1>& at, int64_t size) {
      AddBytes(kernel, data + at.of[0], position, size, sums);
      position += size;
    });
    return;
  }
  WithRunSize(loop.run(), [&](auto run) {
    AddShortRuns(kernel, data, loop, run, RunsBefore(begin, run), RunsBefore(end, run), sums);
  });
}

int64_t CompareShare(const std::byte* left, const std::byte* right, const PairLoop& loop,
                     int64_t begin, int64_t end) {
  // Row-major offsets rise along a line, so a line that starts past the best so far is not read.
  int64_t best = kNoDifference;
  const auto compare_run = [&](const Offsets<3>& at, int64_t size) {
    if (at.of[kRowMajor] >= best) return;
    const int64_t byte = Mismatch(left + at.of[kLeft], right + at.of[kRight], size);
    if (byte < size) best = at.of[kRowMajor] + byte;
  };
  if (HasLongRuns(loop)) {
    ForEachLine(loop, 0, begin, end, compare_run);
    return best;
  }
  WithRunSize(loop.run(), [&](auto run) {
    const PairLoop::Dim& dim = loop.dims[1];
    ForEachLine(loop, 1, RunsBefore(begin, run), RunsBefore(end, run),
                [&](Offsets<3> at, int64_t count) {
                  if (at.of[kRowMajor] >= best) return;
                  const int64_t i =
                      MismatchedRun(left + at.of[kLeft], right + at.of[kRight], dim, run, count);
                  if (i == count) return;
                  for (const PairOperand n : {kLeft, kRight, kRowMajor})
                    at.of[n] += i * dim.stride[n];
                  compare_run(at, run);
                });
  });
  return best;
}

}  // namespace opvet::kernels
