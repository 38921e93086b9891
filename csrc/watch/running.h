// Shows, in a file, which calls are in flight. What a crash leaves there says what was running.
#pragma once

#include <cstddef>
#include <string_view>

namespace opvet {

// Shows a name for as long as it lives. Objects on one thread must nest.
class Running {
 public:
  // The start of the file has a row for each thread: names, outermost first, each followed by a
  // newline, and then a zero byte. Threads and names that do not fit are left out.
  static constexpr size_t kRows = 16, kRowBytes = 1024;

  // Maps `file`, which has at least kRows * kRowBytes bytes. A process shows on one file at a time,
  // and on none after -1.
  static void ShowOn(int file);

  explicit Running(std::string_view name);
  ~Running();

  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;

 private:
  char* start_ = nullptr;
};

}  // namespace opvet
