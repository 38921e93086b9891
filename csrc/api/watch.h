// Checks, while a libtorch program runs, that operators write and alias only what their schemas
// declare. It changes no result. See docs/cpp.md.
//
//   opvet::Watch watch;
//   Train();
//   const opvet::Report report = watch.Read();
//   if (!report.ok()) std::cerr << report;
#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <string>
#include <vector>

namespace opvet {

// One way in which one operator breaks its schema, however often it does.
struct Finding {
  std::string code;      // "undeclared-mutation" or "undeclared-alias".
  std::string op;        // "mine::scale", or "mine::scale.out" for an overload.
  std::string argument;  // What is written or aliased: "x", "xs[2]", "result[0]".
  std::string message;   // One sentence.
  std::string schema;
  std::string registration;  // "registered at ops.cc:12"
  std::string backtrace;     // Of the first call that showed it; on a GPU, of the first call.
  int64_t calls = 0;         // How many calls showed it.
};

struct Report {
  std::vector<Finding> findings;  // In the order of their first calls.
  int64_t calls_checked = 0;
  // They had no memory to read, or something else may have been writing to them.
  int64_t tensors_unchecked = 0;
  std::vector<std::string> blind_spots;  // Why some calls were not checked at all.

  bool ok() const { return findings.empty(); }
};

std::ostream& operator<<(std::ostream& out, const Finding& finding);
std::ostream& operator<<(std::ostream& out, const Report& report);

// Watches every thread for as long as it lives. Watches may nest or overlap.
class Watch {
 public:
  enum class Ops {
    kCustom,  // Operators outside PyTorch's own namespaces.
    kAll,
  };

  [[nodiscard]] explicit Watch(Ops ops = Ops::kCustom);

  // Prints the report to stderr if it has a finding that no Read has returned.
  ~Watch();

  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  // What has been seen so far. Any thread may call it. It waits for the GPUs in use, which nothing
  // else does.
  [[nodiscard]] Report Read() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace opvet
