#ifndef APOLLO_PRELUDE
#define APOLLO_PRELUDE
namespace apollo {

// Inline PTX. The emulator, which is no CUDA compiler, has its own versions of these.
#ifdef __CUDACC__
__device__ __forceinline__ float from_float16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ unsigned short to_float16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Four 8x8 matrices of halves from shared memory. Lane n names row n % 8 of matrix n / 8.
__device__ __forceinline__ void load_matrices(unsigned* m, const unsigned short* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"((unsigned)__cvta_generic_to_shared(row))
               : "memory");
}

__device__ __forceinline__ void load_transposed_matrices(unsigned* m, const unsigned short* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"((unsigned)__cvta_generic_to_shared(row))
               : "memory");
}

// c[16x8] += a[16x16] * b[16x8], across a warp, in the layout of mma.m16n8k16.
__device__ __forceinline__ void multiply_float16(float* c, const unsigned* a, const unsigned* b) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
#pragma unroll
  for (int part = 0; part < 2; ++part)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[2 * part]), "r"(a[2 * part + 1]), "r"(b[part]));
#endif
}

#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ void multiply_bfloat16(float* c, const unsigned* a, const unsigned* b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif
#endif

// Never part of an FMA: `x * s - max(x * s)` must round the product the same way both times.
#ifdef __CUDACC__
__device__ __forceinline__ float product(float a, float b) { return __fmul_rn(a, b); }
__device__ __forceinline__ double product(double a, double b) { return __dmul_rn(a, b); }
#else
template <class T> T product(T a, T b) { return a * b; }
#endif

template <int bytes> struct Word;
template <> struct Word<2> { typedef unsigned short type; };
template <> struct Word<4> { typedef unsigned type; };
template <> struct Word<8> { typedef uint2 type; };
template <> struct Word<16> { typedef uint4 type; };

// One access. Both addresses are multiples of `bytes`.
template <int bytes> __device__ __forceinline__ void copy(void* to, const void* from) {
  *(typename Word<bytes>::type*)to = *(const typename Word<bytes>::type*)from;
}

template <int bytes> __device__ __forceinline__ void clear(void* to) {
  *(typename Word<bytes>::type*)to = typename Word<bytes>::type{};
}

template <class To, class From> __device__ __forceinline__ To bits_as(From value) {
  union { From from; To to; } both = {value};
  return both.to;
}

__device__ __forceinline__ float from_bfloat16(unsigned short bits) { return bits_as<float>((unsigned)bits << 16); }

__device__ __forceinline__ unsigned short to_bfloat16(float value) {
  unsigned bits = bits_as<unsigned>(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

__device__ __forceinline__ void use_prelude() {}

// The value of the lane whose number differs from ours by the bits of `mask`.
template <class T> __device__ __forceinline__ T exchange(T value, int mask) {
  return (T)__shfl_xor_sync(0xffffffffu, +value, mask);
}

}  // namespace apollo
#endif
