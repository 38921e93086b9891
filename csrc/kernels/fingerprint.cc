#include "csrc/kernels/fingerprint.h"

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <c10/core/Event.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "csrc/kernels/cuda_kernels.h"
#include "csrc/kernels/host_scan.h"
#include "csrc/kernels/tensor_access.h"

namespace opvet {

using kernels::DirectDeviceScope;
using kernels::kLanes;
using kernels::kRowBytes;
using kernels::LaneSums;
using kernels::ViewLoop;

namespace {

// The ATen path widens this much at a time, which keeps its temporaries near 64 MiB, besides
// the packed copy of a view that has gaps.
constexpr int64_t kAtenSliceBytes = 16 << 20;

ViewLoop LoopOver(const at::Tensor& t) {
  return kernels::LoopOverView(kernels::AsSpan(t.sizes()), kernels::AsSpan(t.strides()),
                               t.element_size());
}

void AddOnHost(const at::Tensor& t, LaneSums& sums) {
  const kernels::RowKernel& kernel = kernels::RowKernels().front();
  const std::byte* data = kernels::BytesOf(t);
  if (t.is_non_overlapping_and_dense()) {
    const int64_t bytes = t.numel() * t.element_size();
    if (bytes <= kernels::kGrainBytes) return kernels::AddBytes(kernel, data, 0, bytes, sums);
  }
  const ViewLoop loop = LoopOver(t);
  if (loop.bytes <= kernels::kGrainBytes) {
    return kernels::AddShare(kernel, data, loop, 0, loop.bytes, sums);
  }
  std::mutex mutex;
  at::parallel_for(0, loop.bytes, kernels::kGrainBytes, [&](int64_t begin, int64_t end) {
    LaneSums share = {};
    kernels::AddShare(kernel, data, loop, begin, end, share);
    const std::lock_guard lock(mutex);
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += share[lane];
  });
}

// An int64 tensor with the operators that RowsToKeys needs.
struct TensorWords {
  TensorWords operator|(int64_t x) const { return {values.bitwise_or(x)}; }
  TensorWords operator*(int64_t x) const { return {values.mul(x)}; }
  TensorWords operator&(int64_t x) const { return {values.bitwise_and(x)}; }
  TensorWords operator>>(int64_t x) const { return {values.bitwise_right_shift(x)}; }
  TensorWords operator+(const TensorWords& x) const { return {values.add(x.values)}; }
  TensorWords operator^(const TensorWords& x) const { return {values.bitwise_xor(x.values)}; }

  at::Tensor values;
};

// The sums of a slice of packed bytes. Products and sums wrap in int64 as they would in uint64.
at::Tensor SumSlice(const at::Tensor& bytes, int64_t first_row) {
  const int64_t rows = (bytes.numel() + kRowBytes - 1) / kRowBytes;
  // The copy pads the last row and aligns the words.
  const at::Tensor padded = bytes.new_zeros({rows * kRowBytes});
  padded.narrow(0, 0, bytes.numel()).copy_(bytes);
  const at::Tensor words = padded.view(at::kInt).view({rows, kLanes}).to(at::kLong);
  words.bitwise_and_(int64_t{UINT32_MAX});
  TensorWords keys{at::arange(first_row, first_row + rows, words.options())};
  kernels::RowsToKeys(keys);
  return words.mul_(keys.values.unsqueeze(1)).sum(0);
}

}  // namespace

Fingerprint Fingerprint::Of(const at::Tensor& t) {
  Fingerprint result;
  if (t.numel() == 0) return result;
  if (t.is_cpu()) {
    AddOnHost(t, result.host_);
    return result;
  }
#ifdef OPVET_WITH_CUDA
  if (t.is_cuda()) {
    const DirectDeviceScope scope(t.device());
    const c10::Stream stream = kernels::CurrentStream(t.device());
    at::Tensor sums = at::empty({kLanes}, at::TensorOptions(t.device()).dtype(at::kLong));
    kernels::LaunchSums(kernels::BytesOf(t), LoopOver(t), sums.mutable_data_ptr<int64_t>(),
                        stream.native_handle());
    result.device_ = OnDevice{std::move(sums), stream};
    return result;
  }
#endif
  result = ThroughAten(t);
  return result;
}

Fingerprint Fingerprint::ThroughAten(const at::Tensor& t) {
  Fingerprint result;
  if (t.numel() == 0) return result;
  const DirectDeviceScope scope(t.device());
  const at::Tensor bytes = kernels::ByteView(t, LoopOver(t), 0).reshape({-1});
  at::Tensor sums = SumSlice(bytes.slice(0, 0, kAtenSliceBytes), 0);
  for (int64_t at = kAtenSliceBytes; at < bytes.numel(); at += kAtenSliceBytes) {
    sums.add_(SumSlice(bytes.slice(0, at, at + kAtenSliceBytes), at / kRowBytes));
  }
  result.device_ = OnDevice{std::move(sums), kernels::CurrentStream(t.device())};
  return result;
}

const at::Tensor& Fingerprint::OnDevice::ForCurrentStream() const {
  const c10::impl::VirtualGuardImpl backend(stream.device_type());
  const c10::Stream current = backend.getStream(stream.device());
  if (current != stream) {
    c10::Event written(stream.device_type());
    written.record(stream);
    written.block(current);
    // Or the allocator could hand the memory out again while the current stream still reads it.
    backend.recordDataPtrOnStream(sums.storage().data_ptr(), current);
  }
  return sums;
}

LaneSums Fingerprint::sums() const {
  if (on_host()) return host_;
  const DirectDeviceScope scope(device_->sums.device());
  const at::Tensor copy = device_->ForCurrentStream().cpu();
  LaneSums result;
  std::memcpy(result.data(), copy.const_data_ptr(), sizeof(result));
  return result;
}

void Fingerprint::CountIfDifferent(const Fingerprint& other, const at::Tensor& count) const {
  TORCH_CHECK_VALUE(count.scalar_type() == at::kInt && count.numel() == 1,
                    "the count must be one int32, but is ", count.scalar_type(), count.sizes());
  const DirectDeviceScope scope(count.device());
  if (on_host() && other.on_host()) {
    if (host_ != other.host_) count.add_(1);
    return;
  }
  for (const Fingerprint* side : {this, &other}) {
    TORCH_CHECK_VALUE(!side->on_host() && side->device_->sums.device() == count.device(),
                      "both fingerprints must be on the count's device, ", count.device());
  }
  const at::Tensor& left = device_->ForCurrentStream();
  const at::Tensor& right = other.device_->ForCurrentStream();
#ifdef OPVET_WITH_CUDA
  if (count.is_cuda()) {
    return kernels::LaunchCountIfDifferent(
        left.const_data_ptr<int64_t>(), right.const_data_ptr<int64_t>(),
        count.mutable_data_ptr<int32_t>(), kernels::CurrentStream(count.device()).native_handle());
  }
#endif
  count.add_(left.ne(right).any());
}

}  // namespace opvet
