// Routes PyTorch's CPU allocations, from Python and from C++, to the open guard.
#pragma once

namespace opvet {

// Once, and for good: storages remember their allocator, and oneDNN frees through whichever is
// installed at the time. While no guard is open it passes every request on.
void InstallCpuAllocator();

}  // namespace opvet
