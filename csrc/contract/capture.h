// Whether work on a CUDA device would be recorded in a graph rather than run.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

namespace opvet {

// Asks the driver that torch has loaded, so that it also holds in a build without nvcc.
inline bool IsCapturing(c10::Device device) {
  if (!device.is_cuda()) return false;
  using Query = int (*)(void* stream, int* status);
  static const auto query = reinterpret_cast<Query>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuStreamIsCapturing"));
  if (query == nullptr) return false;
  // CUDA_ERROR_STREAM_CAPTURE_IMPLICIT: work on the default stream would spoil another's capture.
  constexpr int kWouldJoinACapture = 906;
  int status = 0;
  void* stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
  const int error = query(stream, &status);
  return error == kWouldJoinACapture || (error == 0 && status != 0);
}

}  // namespace opvet
