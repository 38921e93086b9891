#include "csrc/watch/checked_call.h"

#include <gtest/gtest.h>

#include <functional>
#include <future>
#include <thread>

#include "csrc/watch/device_count.h"
#include "tests/csrc/contract/tensors.h"

namespace opvet {
namespace {

using testing::Matrix;
using testing::Nudge;

const Contract kReads{.arguments = {{.writable = false}}};
const Contract kWrites{.arguments = {{.writable = true}}};

Operands Only(const at::Tensor& x) { return OperandsOf(c10::ArrayRef<at::Tensor>(x)); }

Effects Reading(const at::Tensor& x, bool live, const std::function<void()>& body) {
  const CheckedCall call(Only(x), &kReads, live);
  body();
  return call.Finish(kReads, {}, /*takes_blame=*/true);
}

void WriteOpenly(const at::Tensor& x) {
  WriteNotice notice;
  notice.Post(Only(x), kWrites);
  Nudge(x);
}

TEST(CheckedCall, ExcusesAnotherThreadsDeclaredWriteInALiveProgramOnly) {
  const at::Tensor x = Matrix();
  for (const bool live : {false, true}) {
    const Effects effects = Reading(x, live, [&] { std::jthread(WriteOpenly, x); });
    EXPECT_EQ(effects.Violates(), !live);
    EXPECT_EQ(effects.unchecked.size(), live ? 1 : 0);
  }
}

TEST(CheckedCall, ExcusesAWriteThatBeganBeforeTheCall) {
  const at::Tensor x = Matrix();
  std::promise<void> posted, finished;
  const std::jthread writer([&] {
    WriteNotice notice;
    notice.Post(Only(x), kWrites);
    posted.set_value();
    finished.get_future().wait();
  });
  posted.get_future().wait();
  EXPECT_FALSE(Reading(x, true, [&] { Nudge(x); }).Violates());
  finished.set_value();
}

TEST(CheckedCall, ExcusesNeitherItsOwnThreadNorAWriteThatIsOver) {
  const at::Tensor x = Matrix();
  std::thread(WriteOpenly, x).join();
  EXPECT_TRUE(Reading(x, true, [&] { WriteOpenly(x); }).Violates());
}

TEST(CheckedCall, InheritsOnlyWhatACallInsideWasBlamedFor) {
  const at::Tensor x = Matrix();
  const auto nudge = [&] { Nudge(x); };
  EXPECT_TRUE(Reading(x, true, [&] { Reading(x, true, nudge); }).writes.at(0).inherited);
  EXPECT_FALSE(Reading(x, true, nudge).writes.at(0).inherited);
}

// ThroughAten takes a device's path on the CPU.
TEST(DeviceCount, CountsTheComparisonsThatDiffer) {
  const at::Tensor x = Matrix();
  // More counts than one block of counters holds.
  for (int i = 0; i < 1100; ++i) {
    DeviceCount count;
    for (int j = 0; j < 3; ++j) {
      const Fingerprint before = Fingerprint::ThroughAten(x);
      if (j < i % 4) Nudge(x);
      count.Add({{}, x.device(), before, Fingerprint::ThroughAten(x)});
    }
    ASSERT_EQ(count.Read(), i % 4);
  }
}

}  // namespace
}  // namespace opvet
