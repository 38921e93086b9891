#pragma once

// Unrolling lets a GPU thread keep a small array in registers.
#ifdef __CUDA_ARCH__
#define OPVET_UNROLL _Pragma("unroll")
#define OPVET_NO_UNROLL _Pragma("unroll 1")
#else
#define OPVET_UNROLL
#define OPVET_NO_UNROLL
#endif

// Marks code that the CUDA kernels share with the host, where tests reach it without a GPU.
#ifdef __CUDACC__
#define OPVET_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define OPVET_HOST_DEVICE inline __attribute__((always_inline))
#endif
