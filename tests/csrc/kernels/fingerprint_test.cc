// What only C++ can see. The rest of the behaviour is tested from Python, in tests/kernels.

#include "csrc/kernels/fingerprint.h"

#include <ATen/ops/arange.h>
#include <ATen/record_function.h>
#include <gtest/gtest.h>

#include <type_traits>

#include "csrc/kernels/first_difference.h"

namespace opvet {
namespace {

static_assert(std::is_nothrow_move_constructible_v<Fingerprint>);

// Counts the operators that this thread calls while it lives.
class OperatorCounter {
 public:
  OperatorCounter() { count = 0; }
  ~OperatorCounter() { at::removeCallback(handle_); }

  static inline int count = 0;

 private:
  static std::unique_ptr<at::ObserverContext> Count(const at::RecordFunction&) {
    ++count;
    return nullptr;
  }

  at::CallbackHandle handle_ = at::addThreadLocalCallback(at::RecordFunctionCallback(Count));
};

TEST(Fingerprint, IsThatOfAnEmptyTensorByDefault) {
  EXPECT_TRUE(Fingerprint().on_host());
  EXPECT_TRUE(Fingerprint() == Fingerprint::Of(at::arange(0)));
  EXPECT_FALSE(Fingerprint() == Fingerprint::Of(at::arange(2)));
}

TEST(Kernels, CallNoOperatorThatAnObserverSees) {
  const at::Tensor dense = at::arange(1 << 18), stepped = dense.slice(0, 0, 100, 3);
  const OperatorCounter counter;
  for (const at::Tensor& t : {dense, stepped}) {
    EXPECT_TRUE(Fingerprint::Of(t) == Fingerprint::ThroughAten(t));
    EXPECT_EQ(FirstDifference(t, t), std::nullopt);
    EXPECT_EQ(FirstDifferenceThroughAten(t, t), std::nullopt);
  }
  EXPECT_EQ(counter.count, 0);

  dense.sum();
  EXPECT_GT(counter.count, 0);
}

}  // namespace
}  // namespace opvet
