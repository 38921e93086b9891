#include "csrc/contract/call_check.h"

#include <ATen/core/ivalue.h>
#include <ATen/ops/from_blob.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <functional>
#include <random>
#include <string>
#include <vector>

#include "tests/csrc/contract/tensors.h"

namespace opvet {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using testing::Matrix;
using testing::Nudge;
using Values = std::vector<c10::IValue>;
using Tensors = std::vector<at::Tensor>;

Operands Of(const Values& values) {
  return OperandsOf(c10::ArrayRef<const c10::IValue>(values.data(), values.size()));
}

Effects Call(const std::string& schema, const Values& arguments,
             const std::function<Values()>& kernel) {
  const Contract contract = Contract::OfOperator(torch::jit::parseSchema(schema));
  const CallCheck check(Of(arguments));
  return check.Finish(contract, Of(kernel()));
}

std::string Name(const char* kind, Place place) {
  const std::string name = kind + std::to_string(place.position);
  return place.item == Place::kWhole ? name : name + "[" + std::to_string(place.item) + "]";
}

std::vector<std::string> Violations(const Effects& effects) {
  std::vector<std::string> found;
  for (const Write& write : effects.writes) {
    const char* kind = write.change == Change::kValues ? "values of arg" : "metadata of arg";
    if (write.violates()) found.push_back(Name(kind, write.argument));
  }
  for (const Alias& alias : effects.aliases) {
    if (!alias.violates()) continue;
    found.push_back(Name("out", alias.result) + " is " +
                    Name(alias.source_is_result ? "out" : "arg", alias.source));
  }
  EXPECT_EQ(effects.Violates(), !found.empty());
  return found;
}

auto Nudging(const at::Tensor& t) {
  return [t] { return Nudge(t), Values{}; };
}

auto Returning(const Values& results) {
  return [results] { return results; };
}

TEST(Writes, APureCallHasNoEffects) {
  const at::Tensor x = Matrix();
  const Effects effects = Call("t::f(Tensor x, int n) -> Tensor", {x, 2}, Returning({x.mul(2)}));
  EXPECT_THAT(effects.writes, IsEmpty());
  EXPECT_THAT(effects.aliases, IsEmpty());
  EXPECT_THAT(effects.unchecked, IsEmpty());
}

TEST(Writes, OneUlpIsAViolationUnlessDeclared) {
  const at::Tensor x = Matrix();
  EXPECT_THAT(Violations(Call("t::f(int n, Tensor x) -> ()", {1, x}, Nudging(x))),
              ElementsAre("values of arg1"));
  const Effects declared = Call("t::f(Tensor(a!) x) -> ()", {x}, Nudging(x));
  EXPECT_THAT(Violations(declared), IsEmpty());
  EXPECT_EQ(declared.writes.at(0).change, Change::kValues);
}

// Small dense tensors are copied, and others fingerprinted.
TEST(Writes, TheLastElementCountsAtAnySizeAndLayout) {
  for (const int64_t rows : {1, 63, 64, 65, 200}) {
    const at::Tensor whole = Matrix(rows, 2);
    for (const at::Tensor& x : {whole, whole.t(), whole.select(1, 1)}) {
      const auto schema = "t::f(Tensor x) -> ()";
      EXPECT_THAT(Violations(Call(schema, {x}, Returning({}))), IsEmpty());
      EXPECT_THAT(Violations(Call(schema, {x}, Nudging(whole[rows - 1][1]))),
                  ElementsAre("values of arg0"));
    }
  }
}

TEST(Writes, ADeclaredWriteThatDidNotHappenIsRecorded) {
  const Effects effects = Call("t::f(Tensor(a!) x) -> ()", {Matrix()}, Returning({}));
  EXPECT_EQ(effects.writes.at(0).change, Change::kNone);
}

TEST(Writes, AnAliasAnnotationAllowsNoWrite) {
  const at::Tensor x = Matrix();
  EXPECT_THAT(Violations(Call("t::f(Tensor(a) x) -> ()", {x}, Nudging(x))),
              ElementsAre("values of arg0"));
}

TEST(Writes, ListsNameTheItem) {
  const Tensors xs = {Matrix(), Matrix(), Matrix()};
  EXPECT_THAT(Violations(Call("t::f(Tensor[] xs) -> ()", {xs}, Nudging(xs[2]))),
              ElementsAre("values of arg0[2]"));
  EXPECT_THAT(Violations(Call("t::f(Tensor(a!)[] xs) -> ()", {xs}, Nudging(xs[2]))), IsEmpty());
}

TEST(Writes, NoneKeepsItsPlace) {
  const at::Tensor x = Matrix();
  const c10::List<std::optional<at::Tensor>> some({std::nullopt, x});
  const Values arguments = {c10::IValue(), at::Tensor(), Tensors{}, some};
  const auto schema = "t::f(Tensor? a, Tensor? b, Tensor[] c, Tensor?[] d) -> ()";
  EXPECT_THAT(Violations(Call(schema, arguments, Nudging(x))), ElementsAre("values of arg3[1]"));
  EXPECT_THAT(Violations(Call("t::f(Tensor(a!)? x) -> ()", {x}, Nudging(x))), IsEmpty());
}

TEST(Writes, MetadataCounts) {
  const std::function<void(const at::Tensor&)> changes[] = {
      [](const at::Tensor& t) { t.t_(); },
      [](const at::Tensor& t) { t.unsqueeze_(0); },
      [](const at::Tensor& t) { t.resize_({100}); },
      [](const at::Tensor& t) { t.as_strided_({3, 3}, {1, 1}); },
      [](const at::Tensor& t) { t.set_(t.clone()); },
      [](const at::Tensor& t) { t._set_neg(true); },
  };
  for (const auto& change : changes) {
    const at::Tensor x = Matrix(3, 3);
    EXPECT_THAT(Violations(Call("t::f(Tensor x) -> ()", {x}, [&] { return change(x), Values{}; })),
                ElementsAre("metadata of arg0"));
  }
}

TEST(Writes, OutMayBeResizedAndReturned) {
  const at::Tensor x = Matrix(), out = x.new_empty({0});
  const auto schema = "t::f.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)";
  const Effects effects = Call(schema, {x, out}, [&] { return Values{out.resize_({24})}; });
  EXPECT_THAT(Violations(effects), IsEmpty());
  EXPECT_EQ(effects.writes.at(0).change, Change::kMetadata);
  EXPECT_THAT(Violations(Call(schema, {x, out}, Returning({x}))), ElementsAre("out0 is arg0"));
}

TEST(Writes, AnArgumentThatOverlapsADeclaredWriteIsExcusedButNotVouchedFor) {
  const at::Tensor x = Matrix();
  for (const at::Tensor& other : {x, x.select(0, 0), x.t()}) {
    const Effects effects = Call("t::f(Tensor(a!) x, Tensor y) -> ()", {x, other}, Nudging(x));
    EXPECT_THAT(Violations(effects), IsEmpty());
    EXPECT_THAT(effects.unchecked, ElementsAre(Place{1}));
  }
}

TEST(Writes, InterleavedViewsDoNotExcuseEachOther) {
  const at::Tensor x = Matrix();
  const Tensors pairs[] = {
      {x.slice(1, 0, 3), x.slice(1, 3, 6)},
      {x.slice(1, 0, 6, 2), x.slice(1, 1, 6, 2)},
      {x.slice(0, 0, 2), x.slice(0, 2, 4)},
  };
  for (const Tensors& pair : pairs) {
    const auto schema = "t::f(Tensor(a!) x, Tensor y) -> ()";
    EXPECT_THAT(Violations(Call(schema, {pair[0], pair[1]}, Nudging(pair[0]))), IsEmpty());
    EXPECT_THAT(Violations(Call(schema, {pair[0], pair[1]}, Nudging(pair[1]))),
                ElementsAre("values of arg1"));
  }
}

TEST(Writes, FreedStorageIsNeverRead) {
  const at::Tensor x = Matrix();
  const auto free = [&] {
    x.storage().set_data_ptr_noswap(c10::DataPtr(nullptr, at::kCPU));
    x.storage().set_nbytes(0);
    return Values{};
  };
  EXPECT_THAT(Violations(Call("t::f(Tensor x) -> ()", {x}, free)), ElementsAre("metadata of arg0"));
  const Effects freed = Call("t::f(Tensor x) -> ()", {x}, Returning({}));
  EXPECT_THAT(Violations(freed), IsEmpty());
  EXPECT_THAT(freed.unchecked, ElementsAre(Place{0}));
}

TEST(Writes, TensorsWithoutMemoryAreUnchecked) {
  const at::Tensor meta = Matrix().to(at::kMeta);
  const Effects effects = Call("t::f(Tensor x) -> Tensor", {meta}, Returning({meta.clone()}));
  EXPECT_THAT(Violations(effects), IsEmpty());
  EXPECT_THAT(effects.unchecked, ElementsAre(Place{0}));
}

TEST(Writes, SparseValuesAreRead) {
  for (const at::Tensor& x : {Matrix().to_sparse(), Matrix().to_sparse_csr()}) {
    const auto schema = "t::f(Tensor x) -> Tensor";
    EXPECT_THAT(Violations(Call(schema, {x}, Returning({x.clone()}))), IsEmpty());
    EXPECT_THAT(Violations(Call(schema, {x}, Nudging(x.values()))), ElementsAre("values of arg0"));
    EXPECT_THAT(Violations(Call(schema, {x}, Returning({x.values()}))),
                ElementsAre("out0 is arg0"));
  }
}

TEST(Writes, KnownLiesAreExcusedForATenAlone) {
  const at::Tensor x = Matrix(), mean = Matrix();
  const std::string rest = "::native_batch_norm(Tensor input, Tensor? running_mean) -> ()";
  EXPECT_THAT(Violations(Call("aten" + rest, {x, mean}, Nudging(mean))), IsEmpty());
  EXPECT_THAT(Violations(Call("aten" + rest, {x, mean}, Nudging(x))),
              ElementsAre("values of arg0"));
  EXPECT_THAT(Violations(Call("t" + rest, {x, mean}, Nudging(mean))),
              ElementsAre("values of arg1"));
}

TEST(Aliases, AViewNeedsTheSameAnnotation) {
  const at::Tensor x = Matrix(), y = Matrix();
  const auto view = Returning({y.select(0, 1)});
  EXPECT_THAT(Violations(Call("t::f(Tensor x, Tensor(a) y) -> Tensor(a)", {x, y}, view)),
              IsEmpty());
  for (const char* schema :
       {"t::f(Tensor x, Tensor y) -> Tensor", "t::f(Tensor(a) x, Tensor(b) y) -> Tensor(a)",
        "t::f(Tensor x, Tensor(a!) y) -> Tensor"}) {
    EXPECT_THAT(Violations(Call(schema, {x, y}, view)), ElementsAre("out0 is arg1")) << schema;
  }
}

TEST(Aliases, WildcardsAndLists) {
  const at::Tensor x = Matrix();
  const auto chunks = Returning({x.chunk(2)});
  EXPECT_THAT(Violations(Call("t::f(Tensor(a -> *) x) -> Tensor(a)[]", {x}, chunks)), IsEmpty());
  EXPECT_THAT(Violations(Call("t::f(Tensor(*) x) -> Tensor(*)", {x}, Returning({x.t()}))),
              IsEmpty());
  EXPECT_THAT(Violations(Call("t::f(Tensor(a -> *) x) -> Tensor[]", {x}, chunks)),
              ElementsAre("out0[0] is arg0", "out0[1] is arg0"));
}

TEST(Aliases, ArgumentsThatAliasEachOtherShareTheDeclaration) {
  const at::Tensor x = Matrix();
  const Effects effects =
      Call("t::f(Tensor(a!) x, Tensor y) -> Tensor(a!)", {x, x.t()}, Returning({x}));
  EXPECT_EQ(effects.aliases.size(), 2);
  EXPECT_THAT(Violations(effects), IsEmpty());
}

TEST(Aliases, ResultsMayNotShareUndeclared) {
  const at::Tensor fresh = Matrix();
  const auto both = Returning({fresh, fresh.t()});
  EXPECT_THAT(Violations(Call("t::f() -> (Tensor, Tensor)", {}, both)),
              ElementsAre("out1 is out0"));
  EXPECT_THAT(Violations(Call("t::f() -> (Tensor(a), Tensor(a))", {}, both)), IsEmpty());
}

TEST(Aliases, AddressesDecideNotStorageObjects) {
  const at::Tensor x = Matrix();
  const auto schema = "t::f(Tensor x) -> Tensor";
  EXPECT_THAT(Violations(Call(schema, {x}, Returning({at::from_blob(x.data_ptr(), {3})}))),
              ElementsAre("out0 is arg0"));
  EXPECT_THAT(Violations(Call(schema, {x}, [&] { return Values{x._lazy_clone()}; })), IsEmpty());
  EXPECT_THAT(Violations(Call(schema, {x}, Returning({x.slice(0, 0, 0)}))), IsEmpty());
}

TEST(Aliases, WithoutASchemaAutogradMustKnow) {
  const Tensors arguments = {Matrix()};
  const auto returning = [&](const Tensors& results) {
    const CallCheck check(OperandsOf(arguments));
    return check.Finish(Contract::OfAutograd(arguments, {false}, results), OperandsOf(results));
  };
  EXPECT_THAT(Violations(returning({arguments[0].t(), arguments[0].detach()})), IsEmpty());
  EXPECT_THAT(Violations(returning({arguments[0].variable_data()})), ElementsAre("out0 is arg0"));
}

TEST(Contracts, MoreValuesThanTheSchemaNamesAreRefused) {
  EXPECT_THROW(Call("t::f(Tensor x) -> ()", {Matrix(), Matrix()}, Returning({})), c10::IndexError);
}

// Wrongly saying "disjoint" would turn a declared write into a false alarm.
TEST(Regions, ViewsThatShareAnElementAreNeverCalledDisjoint) {
  const at::Tensor base = at::arange(200, at::kLong);
  std::mt19937 random(1);
  const auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };
  const auto view = [&] {
    return base.as_strided({1 + below(4), 1 + below(4)}, {below(13), below(5)}, below(12));
  };
  int told_apart = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    const at::Tensor a = view(), b = view();
    const bool shared = a.reshape({-1, 1}).eq(b.reshape({1, -1})).any().item<bool>();
    const bool may = Footprint(a).MayShareElements(Footprint(b));
    ASSERT_TRUE(may || !shared) << a << b;
    told_apart += !may;
  }
  EXPECT_GT(told_apart, 500);
}

}  // namespace
}  // namespace opvet
