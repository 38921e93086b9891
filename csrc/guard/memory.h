// The memory behind one guarded allocation, fences included, wherever it lives.
#pragma once

#include <cstdint>
#include <optional>

#include "csrc/guard/paint.h"

namespace opvet {

// Owns it. Ranges are counted from data().
class Memory {
 public:
  virtual ~Memory() = default;

  virtual uint8_t* data() const = 0;
  virtual void Paint(ByteRange range, Word word) = 0;
  virtual std::optional<ByteRange> FindDamage(ByteRange range, Word word) const = 0;

  // If not, Paint and FindDamage run operators, which no deleter and no holder of a lock may do.
  virtual bool on_host() const = 0;
};

}  // namespace opvet
