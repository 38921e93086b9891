#include "csrc/contract/region.h"

#include <c10/core/impl/COW.h>

#include <algorithm>

namespace opvet {

Region::Region(const at::TensorBase& tensor)
    : element_size_(static_cast<int64_t>(tensor.itemsize())),
      device_(tensor.device()),
      dtype_(tensor.scalar_type()),
      conjugated_(tensor.is_conj()),
      negated_(tensor.is_neg()) {
  c10::StorageImpl& storage =
      *tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  // The checked accessors throw for a released storage, or copy copy-on-write memory.
  const c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  storage_identity_ = &storage;
  copy_on_write_ = c10::impl::cow::is_cow_data_ptr(data);
  storage_begin_ = reinterpret_cast<uintptr_t>(data.get());
  storage_end_ = storage_begin_ + (data.get() == nullptr ? 0 : storage.nbytes());

  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  int64_t span = element_size_;
  dimensions_.resize_for_overwrite(sizes.size());
  for (size_t d = 0; d < sizes.size(); ++d) {
    dimensions_[d] = {sizes[d], strides[d] * element_size_};
    span += (sizes[d] - 1) * strides[d] * element_size_;
  }
  begin_ = storage_begin_ + tensor.storage_offset() * element_size_;
  end_ = begin_ + (tensor.numel() == 0 ? 0 : span);
}

bool Region::SharesStorage(const Region& other) const {
  if (empty() || other.empty()) return false;
  if (storage_identity_ == other.storage_identity_) return true;
  // Lazy clones share addresses, yet a write to one never shows in the other.
  if (copy_on_write_ || other.copy_on_write_ || device_ != other.device_) return false;
  return storage_begin_ < other.storage_end_ && other.storage_begin_ < storage_end_;
}

bool Region::MayShareElements(const Region& other) const {
  if (!SharesStorage(other) || end_ <= other.begin_ || other.end_ <= begin_) return false;
  const auto separates = [&](const Dimension& dimension) {
    return dimension.size > 1 && dimension.stride > 0 && InterleavesWith(other, dimension.stride);
  };
  return std::ranges::none_of(dimensions_, separates) &&
         std::ranges::none_of(other.dimensions_, separates);
}

bool Region::SameView(const Region& other) const {
  return storage_identity_ == other.storage_identity_ && dtype_ == other.dtype_ &&
         begin_ - storage_begin_ == other.begin_ - other.storage_begin_ &&
         dimensions_ == other.dimensions_ && conjugated_ == other.conjugated_ &&
         negated_ == other.negated_;
}

int64_t Region::WidthModulo(int64_t pitch) const {
  int64_t width = element_size_;
  for (const Dimension& dimension : dimensions_) {
    width += (dimension.size - 1) * (dimension.stride % pitch);
  }
  return width;
}

bool Region::InterleavesWith(const Region& other, int64_t pitch) const {
  const int64_t distance = static_cast<int64_t>(other.begin_ - begin_);
  const int64_t other_start = (distance % pitch + pitch) % pitch;
  return WidthModulo(pitch) <= other_start && other_start + other.WidthModulo(pitch) <= pitch;
}

}  // namespace opvet
