// How one kernel source serves both the CPU and CUDA.
//
// A kernel is a struct of pointers and sizes with the method
//
//   template <typename Team> OPVET_DEVICE void Run(Team team, int64_t item) const;
//
// Items are independent, and each goes to one team: a thread on the CPU, a block on a GPU. Every
// member of the team executes Run, and the loops of the team share out the work:
//
//   ForEach(n, body)                        body(i)
//   ForEach(rows, columns, of_row, body)    body(i, j, of_row(i))
//   Sum(n, term)                            returns the sum of term(i), to every member
//   RowSums(rows, columns, term, emit)      emit(i, the sum over j of term(i, j))
//   ColumnSums(rows, columns, term, emit)   emit(j, the sum over i of term(i, j))
//
// Each loop ends in a barrier and adds in a fixed order. So a kernel is deterministic and free of
// races as long as it writes only in `body` and `emit`, no index of a loop touches what another
// index of that loop writes, and it reads outside a loop only what it never writes.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define OPVET_DEVICE __device__
#else
#define OPVET_DEVICE
#endif

namespace opvet::ops {

// Queues items [0, count) on `stream`. Returns null, or CUDA's reason for refusing the launch.
// An operator's .cu file instantiates it for each of its kernels.
template <typename Kernel>
const char* LaunchOnCuda(const Kernel& kernel, int64_t count, void* stream);

}  // namespace opvet::ops
