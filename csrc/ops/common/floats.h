// 16-bit elements that have the same type in .cc and .cu files, where torch's are out of reach.
// They only store: arithmetic is in float, and an assignment rounds to nearest even.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#else
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#endif

namespace opvet::ops {

struct Half {
  uint16_t bits;
#ifdef __CUDACC__
  __device__ operator float() const { return __half2float(__ushort_as_half(bits)); }
  __device__ void operator=(float value) { bits = __half_as_ushort(__float2half_rn(value)); }
#else
  operator float() const { return c10::Half(bits, c10::Half::from_bits()); }
  void operator=(float value) { bits = c10::Half(value).x; }
#endif
};

struct BFloat16 {
  uint16_t bits;
#ifdef __CUDACC__
  __device__ operator float() const { return __bfloat162float(__ushort_as_bfloat16(bits)); }
  __device__ void operator=(float value) {
    bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
  }
#else
  operator float() const { return c10::BFloat16(bits, c10::BFloat16::from_bits()); }
  void operator=(float value) { bits = c10::BFloat16(value).x; }
#endif
};

}  // namespace opvet::ops
