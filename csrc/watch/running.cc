#include "csrc/watch/running.h"

#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <system_error>

namespace opvet {
namespace {

constexpr size_t kBoardBytes = Running::kRows * Running::kRowBytes;

// Mapped anew in place and never unmapped, since calls in flight point into it.
constinit std::atomic<char*> board{nullptr};
constinit std::atomic<bool> showing{false};
constinit std::atomic<bool> taken[Running::kRows];

struct Row {
  size_t index = 0;
  char* end = nullptr;  // Null while the thread has no row.

  char* begin() const { return board + index * Running::kRowBytes; }
};
constinit thread_local Row row;

}  // namespace

void Running::ShowOn(int file) {
  showing = false;
  const int flags = (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED) | (board ? MAP_FIXED : 0);
  void* mapped = mmap(board, kBoardBytes, PROT_READ | PROT_WRITE, flags, file, 0);
  if (mapped == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  board = static_cast<char*>(mapped);
  showing = file >= 0;
}

Running::Running(std::string_view name) {
  if (!showing.load(std::memory_order_acquire)) return;
  name = name.substr(0, kRowBytes / 4);
  if (row.end == nullptr) {
    for (row.index = 0; taken[row.index].exchange(true, std::memory_order_acquire);) {
      if (++row.index == kRows) return;
    }
    row.end = row.begin();
  }
  if (row.end + name.size() + 2 > row.begin() + kRowBytes) return;
  start_ = row.end;
  row.end += name.copy(row.end, name.size());
  *row.end++ = '\n';
  *row.end = '\0';
}

Running::~Running() {
  if (start_ == nullptr) return;
  *start_ = '\0';
  row.end = start_;
  if (row.end != row.begin()) return;
  row.end = nullptr;
  taken[row.index].store(false, std::memory_order_release);
}

}  // namespace opvet
