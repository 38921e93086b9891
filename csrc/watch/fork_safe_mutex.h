#pragma once

#include <pthread.h>

#include <mutex>

namespace opvet {

// The one lock of this folder. A DataLoader forks while other threads call operators, so fork waits
// for it. Whoever holds it calls no operator and releases no tensor: either may need the GIL.
inline std::mutex& ForkSafeMutex() {
  static constinit std::mutex mutex;
  static constexpr auto unlock = [] { mutex.unlock(); };
  [[maybe_unused]] static const int once = pthread_atfork([] { mutex.lock(); }, unlock, unlock);
  return mutex;
}

}  // namespace opvet
