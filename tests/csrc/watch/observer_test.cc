#include "csrc/watch/observer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <mutex>
#include <thread>

#include "tests/csrc/watch/operators.h"

namespace opvet {
namespace {

using testing::Call;
using ::testing::ElementsAre;
using ::testing::IsEmpty;
using testing::Matrix;

// Each call's name, with "!" if it broke its contract.
class Names final : public CallSink {
 public:
  void OnCall(const CallRecord& record) override {
    const std::lock_guard lock(mutex_);
    seen.push_back(record.op->name + (record.effects.Violates() ? "!" : ""));
  }
  void OnFailure(const OperatorInfo& op, const std::string& reason) override {
    ADD_FAILURE() << op.name << ": " << reason;
  }

  std::vector<std::string> seen;

 private:
  std::mutex mutex_;
};

class ObserverTest : public ::testing::Test {
 protected:
  const testing::Operators operators_;
  const at::Tensor x_ = Matrix();
  const std::shared_ptr<Names> names_ = std::make_shared<Names>();
};

TEST_F(ObserverTest, SeesCustomOperatorsWhileItLives) {
  {
    const Observer observer(names_, {});
    for (const char* name : {"t::sound", "t::writes", "t::aliases"}) Call(name, x_.add(1));
  }
  Call("t::writes", x_);
  EXPECT_THAT(names_->seen, ElementsAre("t::sound", "t::writes!", "t::aliases!"));
  EXPECT_FALSE(at::hasGlobalCallbacks());
}

TEST_F(ObserverTest, InnerCallsComeFirst) {
  const Observer observer(names_, {.builtin_operators = true});
  Call("t::calls_writes", x_);
  EXPECT_THAT(names_->seen, ElementsAre("t::writes!", "t::calls_writes!"));
}

TEST_F(ObserverTest, LooksThroughCompositeOperators) {
  const Observer observer(names_, {.builtin_operators = true});
  x_.reshape({6, 4}).matmul(x_);
  EXPECT_THAT(names_->seen, ElementsAre("aten::view", "aten::mm"));
}

TEST_F(ObserverTest, TakesABoxedCallsValuesFromTheTopOfTheStack) {
  const Observer observer(names_, {});
  torch::jit::Stack stack = {Matrix(), 7, x_};
  c10::Dispatcher::singleton().findSchemaOrThrow("t::writes", "").callBoxed(stack);
  EXPECT_THAT(names_->seen, ElementsAre("t::writes!"));
}

TEST_F(ObserverTest, ACallThatThrowsIsNotJudgedAndLeavesNoTrace) {
  const Observer observer(names_, {.builtin_operators = true});
  EXPECT_THROW(Call("t::throws", x_), c10::Error);
  x_.sin();
  EXPECT_THAT(names_->seen, ElementsAre("aten::sin"));
  EXPECT_EQ(x_.use_count(), 1);
}

TEST_F(ObserverTest, OverlappingObserversKeepTheirOwnOptions) {
  const auto all = std::make_shared<Names>();
  std::optional<Observer> first(std::in_place, all, ObserverOptions{.builtin_operators = true});
  const Observer second(names_, {});
  Call("t::sound", x_.sin());
  first.reset();
  Call("t::writes", x_.sin());
  EXPECT_THAT(all->seen, ElementsAre("aten::sin", "t::sound"));
  EXPECT_THAT(names_->seen, ElementsAre("t::sound", "t::writes!"));
}

TEST_F(ObserverTest, SeesOtherThreadsWhileObserversComeAndGo) {
  constexpr int kThreads = 3, kCalls = 300;
  const Observer observer(names_, {});
  {
    std::vector<std::jthread> threads;
    for (int t = 0; t < kThreads; ++t) {
      threads.emplace_back([] {
        for (int i = 0; i < kCalls; ++i) Call("t::writes", Matrix());
      });
    }
    for (int i = 0; i < kCalls; ++i) Observer(std::make_shared<Names>(), {});
  }
  EXPECT_EQ(std::ranges::count(names_->seen, "t::writes!"), kThreads * kCalls);
}

TEST_F(ObserverTest, ForgetsTheSchemaOfAnOperatorThatIsDefinedAgain) {
  const Observer observer(names_, {});
  for (const char* schema : {"f(Tensor x) -> Tensor", "f(Tensor(a) x) -> Tensor(a)"}) {
    torch::Library library(torch::Library::FRAGMENT, "again", std::nullopt, __FILE__, __LINE__);
    library.def(schema);
    library.impl("f", c10::kCPU, [](const at::Tensor& x) { return x.alias(); });
    Call("again::f", x_);
  }
  EXPECT_THAT(names_->seen, ElementsAre("again::f!", "again::f"));
}

TEST_F(ObserverTest, KnowsWhenItIsBlind) {
  const Observer observer(names_, {});
  EXPECT_TRUE(Observer::SeesThisThread());
  const at::DisableRecordFunctionGuard off;
  Call("t::writes", x_);
  EXPECT_FALSE(Observer::SeesThisThread());
  EXPECT_THAT(names_->seen, IsEmpty());
}

}  // namespace
}  // namespace opvet
