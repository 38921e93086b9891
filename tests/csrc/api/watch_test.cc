#include "opvet/watch.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <optional>
#include <thread>

#include "tests/csrc/watch/operators.h"

namespace opvet {
namespace {

using testing::Call;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using testing::Matrix;

std::vector<std::string> Summary(const Report& report) {
  std::vector<std::string> lines;
  for (const Finding& f : report.findings) {
    lines.push_back(f.code + " " + f.op + " " + f.argument + " " + std::to_string(f.calls));
  }
  return lines;
}

class WatchTest : public ::testing::Test {
 protected:
  const testing::Operators operators_;
  const at::Tensor x_ = Matrix();
};

TEST_F(WatchTest, ReportsEachFaultOnceWithItsCount) {
  const Watch watch;
  for (const char* name : {"t::writes", "t::sound", "t::aliases", "t::writes"}) Call(name, x_);
  const Report report = watch.Read();
  ASSERT_THAT(Summary(report),
              ElementsAre("undeclared-mutation t::writes x 2", "undeclared-alias t::aliases x 1"));
  EXPECT_FALSE(report.ok());
  EXPECT_EQ(report.calls_checked, 4);
  EXPECT_EQ(report.findings[0].schema, "t::writes(Tensor x) -> Tensor");
  EXPECT_THAT(report.findings[0].registration, HasSubstr("operators.h"));
  EXPECT_THAT(report.findings[0].backtrace, HasSubstr("frame #"));
}

TEST_F(WatchTest, ChecksPyTorchsOperatorsOnRequest) {
  const Watch custom, all(Watch::Ops::kAll);
  Call("t::sound", x_.sin().add_(1));
  EXPECT_EQ(custom.Read().calls_checked, 1);
  EXPECT_EQ(all.Read().calls_checked, 3);
  EXPECT_TRUE(all.Read().ok());
}

TEST_F(WatchTest, BlamesOnlyTheInnermostOperator) {
  const Watch watch;
  Call("t::calls_writes", x_);
  EXPECT_THAT(Summary(watch.Read()), ElementsAre("undeclared-mutation t::writes x 1"));
}

TEST_F(WatchTest, CountsWhatItCannotCheck) {
  const at::Tensor meta = x_.to(at::kMeta);
  const Watch watch;
  Call("t::sound", meta);
  EXPECT_EQ(watch.Read().tensors_unchecked, 1);
  EXPECT_THAT(watch.Read().blind_spots, IsEmpty());
  const at::DisableRecordFunctionGuard off;
  EXPECT_THAT(watch.Read().blind_spots, ElementsAre(HasSubstr("switched off")));
}

TEST_F(WatchTest, PrintsTheFindingsThatNobodyRead) {
  for (const bool read : {false, true}) {
    ::testing::internal::CaptureStderr();
    {
      const Watch watch;
      Call("t::writes", x_);
      if (read) (void)watch.Read();
    }
    const std::string printed = ::testing::internal::GetCapturedStderr();
    EXPECT_EQ(printed.starts_with("error[undeclared-mutation] t::writes: `x` is written"), !read);
  }
}

TEST_F(WatchTest, AReportOutlivesTheOperatorsLibrary) {
  const Watch watch;
  {
    torch::Library library(torch::Library::FRAGMENT, "brief", std::nullopt, __FILE__, __LINE__);
    library.def("f(Tensor x) -> Tensor");
    library.impl("f", c10::kCPU, [](const at::Tensor& x) { return x.alias(); });
    Call("brief::f", x_);
  }
  EXPECT_THAT(Summary(watch.Read()), ElementsAre("undeclared-alias brief::f x 1"));
}

TEST_F(WatchTest, MayEndInsideACall) {
  static std::optional<Watch> watch;
  torch::Library library(torch::Library::FRAGMENT, "ending", std::nullopt, __FILE__, __LINE__);
  library.def("f(Tensor x) -> Tensor");
  library.impl("f", c10::kCPU, [](const at::Tensor& x) { return watch.reset(), x.alias(); });
  watch.emplace();
  EXPECT_TRUE(Call("ending::f", x_).is_alias_of(x_));
  EXPECT_FALSE(at::hasGlobalCallbacks());
}

TEST_F(WatchTest, CanBeReadWhileThreadsCall) {
  constexpr int kThreads = 3, kCalls = 300;
  const Watch watch;
  {
    std::vector<std::jthread> threads;
    for (int t = 0; t < kThreads; ++t) {
      threads.emplace_back([] {
        for (int i = 0; i < kCalls; ++i) Call("t::aliases", Matrix());
      });
    }
    for (int i = 0; i < kCalls; ++i) EXPECT_LE(watch.Read().findings.size(), 1);
  }
  EXPECT_THAT(Summary(watch.Read()), ElementsAre("undeclared-alias t::aliases x 900"));
}

}  // namespace
}  // namespace opvet
