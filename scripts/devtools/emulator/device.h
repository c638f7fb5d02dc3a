// The part of CUDA that our kernels use, in plain C++. It stands in for the toolkit's headers.
#pragma once
#include "runtime.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// With it, g++ would keep a value that another thread changes in a register across a barrier.
#define __restrict__

#define threadIdx emulator::thread_index()
#define blockIdx emulator::block_index()
#define blockDim emulator::block_size()
#define gridDim emulator::grid_size()
#define __syncthreads() emulator::barrier(__LINE__)
#define __trap() emulator::trap()

template <class T>
T __shfl_xor_sync(unsigned members, T value, int mask, int = emulator::WARP, int line = __builtin_LINE()) {
  emulator::shuffle_xor(members, &value, sizeof value, mask, line);
  return value;
}

template <class T, class U> T atomicAdd(T* address, U value) {
  T old;
  emulator::atomic_add(address, (T)value, &old);
  return old;
}

// The runtime copies vectors, because g++ would split a copy into parts that need less alignment.
struct alignas(8) uint2 {
  unsigned x, y;
  uint2() = default;
  uint2(unsigned x, unsigned y) : x(x), y(y) {}
  uint2(const uint2& other) { *this = other; }
  void operator=(const uint2& other) { emulator::copy_vector(this, &other, sizeof other); }
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
  uint4() = default;
  uint4(unsigned x, unsigned y, unsigned z, unsigned w) : x(x), y(y), z(z), w(w) {}
  uint4(const uint4& other) { *this = other; }
  void operator=(const uint4& other) { emulator::copy_vector(this, &other, sizeof other); }
};

#define make_uint2 uint2
#define make_uint4 uint4

#define __int_as_float emulator::bit_cast<float, int>
#define __uint_as_float emulator::bit_cast<float, unsigned>
#define __float_as_int emulator::bit_cast<int, float>
#define __float_as_uint emulator::bit_cast<unsigned, float>
#define __longlong_as_double emulator::bit_cast<double, long long>
#define __double_as_longlong emulator::bit_cast<long long, double>

#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")

// <math.h> would take longer to compile than most models.
#define UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
UNARY(exp) UNARY(exp2) UNARY(exp10) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(sqrt) UNARY(cbrt) UNARY(erf) UNARY(erfc) UNARY(fabs)
UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(round) UNARY(rint) UNARY(nearbyint)
BINARY(pow) BINARY(fmod) BINARY(fmin) BINARY(fmax) BINARY(atan2) BINARY(hypot) BINARY(copysign)
BINARY(nextafter)
#undef UNARY
#undef BINARY
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
template <class T> bool isnan(T x) { return x != x; }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> T abs(T x) { return x <= 0 ? 0 - x : x; }

// As in CUDA, a NaN loses to any number.
template <class A, class B> auto min(A a, B b) { return b < a || a != a ? +b : +a; }
template <class A, class B> auto max(A a, B b) { return b > a || a != a ? +b : +a; }
