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
__device__ __forceinline__ void load_matrices(unsigned* m, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
               : "r"((unsigned)__cvta_generic_to_shared(row))
               : "memory");
}

__device__ __forceinline__ void load_transposed_matrices(unsigned* m, const void* row) {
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
__device__ __forceinline__ unsigned to_tf32(unsigned bits) {
  unsigned rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
  return rounded;
}
__device__ __forceinline__ float nearest_tf32(float x) { return __uint_as_float(to_tf32(__float_as_uint(x))); }
__device__ __forceinline__ void multiply_tf32(float* c, const unsigned* a, const unsigned* b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(to_tf32(a[0])), "r"(to_tf32(a[1])), "r"(to_tf32(a[2])), "r"(to_tf32(a[3])),
                 "r"(to_tf32(b[0])), "r"(to_tf32(b[1])));
}
#define APOLLO_BYTES(name, types)                                                                 \
  __device__ __forceinline__ void multiply_##name(int* c, const unsigned* a, const unsigned* b) { \
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." types ".s32 "                           \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                                 \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));             \
  }
APOLLO_BYTES(int8_int8, "s8.s8")
APOLLO_BYTES(int8_uint8, "s8.u8")
APOLLO_BYTES(uint8_int8, "u8.s8")
APOLLO_BYTES(uint8_uint8, "u8.u8")

// From global to shared memory, or zeros. It is complete when its group has been closed and awaited.
template <int bytes> __device__ __forceinline__ void copy_later(void* to, const void* from, bool inside) {
  unsigned place = __cvta_generic_to_shared(to), taken = inside ? bytes : 0;
  if (bytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(place), "l"(from), "r"(taken) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(place), "l"(from), "r"(taken), "n"(bytes)
                 : "memory");
}
__device__ __forceinline__ void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int pending> __device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// Two neighbours, rounded into one register of a fragment.
__device__ __forceinline__ void pair_float16(unsigned* to, const float* from) {
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(*to) : "f"(from[1]), "f"(from[0]));
}
__device__ __forceinline__ void pair_bfloat16(unsigned* to, const float* from) {
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(*to) : "f"(from[1]), "f"(from[0]));
}
#else
__device__ __forceinline__ void close_copies() {}
template <int pending> __device__ __forceinline__ void await_copies() {}
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// What tells a warp group where a swizzled matrix lies: its lines' bytes, and those of a slab of its lines.
template <int pitch, int slab> __device__ __forceinline__ unsigned long long describe(const void* start) {
  constexpr unsigned long long swizzle = pitch == 128 ? 1 : pitch == 64 ? 2 : 3;
  unsigned low = (unsigned)__cvta_generic_to_shared(start) / 16 + (slab / 16 << 16);
  return swizzle << 62 | 8ull * pitch / 16 << 32 | low;
}
// Lets the tensor cores see what this thread has written to shared memory, once a barrier has passed.
__device__ __forceinline__ void publish_operands() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ __forceinline__ void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int pending> __device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}
// The compiler may move no use of these registers across this point.
template <int count, class T> __device__ __forceinline__ void pin(T* registers) {
#pragma unroll
  for (int n = 0; n < count; ++n)
    if constexpr (T(0.5) != 0) asm volatile("" : "+f"(registers[n])::"memory");
    else asm volatile("" : "+r"(registers[n])::"memory");
}
#endif

// exp(x * slope), where that is not positive, for a weight that is then rounded to a half.
__device__ __forceinline__ float decay(float x, float slope = 1) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * (slope * 1.44269504f)));
  return x;
}
#endif

// Never part of an FMA: `x * s - max(x * s)` must round the product the same way both times.
#ifdef __CUDACC__
__device__ __forceinline__ float product(float a, float b) { return __fmul_rn(a, b); }
__device__ __forceinline__ double product(double a, double b) { return __dmul_rn(a, b); }
#else
template <class T> T product(T a, T b) { return a * b; }
#endif

// These keep NaN.
#if __CUDA_ARCH__ >= 800
__device__ __forceinline__ float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}
__device__ __forceinline__ float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
}
#else
__device__ __forceinline__ float maximum(float a, float b) { return a > b || a != a ? a : b; }
__device__ __forceinline__ float minimum(float a, float b) { return a < b || a != a ? a : b; }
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
