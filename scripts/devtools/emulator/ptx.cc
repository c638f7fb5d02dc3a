// The prelude's inline PTX, after the PTX ISA's fragment layouts for ldmatrix and mma.
//
// Fragments are made of 8x8 matrices. Of each, lane n holds two neighbours in one register:
// columns 2 * (n % 4) and the next of row n / 4, the first in the low half.
// Of TF32 a register holds one element, and of bytes four.
#include <string.h>

#include "runtime.h"

namespace emulator::ptx {
namespace {

int lane() { return thread_index().x % WARP; }
int own_row() { return lane() / 4; }
int own_column() { return lane() % 4 * 2; }
unsigned pair(unsigned short low, unsigned short high) { return low | (unsigned)high << 16; }
float from_bfloat16(unsigned short bits) { return bit_cast<float>((unsigned)bits << 16); }

const Offer* share_rows(const char* operation, const void* row, int line) {
  Offer offer;
  check_row_read(row, sizeof offer.row);
  memcpy(offer.row, row, sizeof offer.row);
  return meet_warp(operation, line, offer);
}

template <class T> float plain(T value) { return value; }

float to_tf32(unsigned bits) {
  bool finite = (bits >> 23 & 255) != 255;
  return bit_cast<float>(finite ? (bits + 0x1000) & ~0x1fffu : bits);  // ties go away from zero
}

// a's matrices go down and then across; b's go along k, and each is held transposed.
template <class Sum, class A, class B>
void multiply(Sum* c, const unsigned* a, const unsigned* b, float (*left)(A), float (*right)(B), int line) {
  constexpr int EACH = 4 / sizeof(A), HALF = 4 * EACH;
  Offer offer;
  for (int n = 0; n < 4 * EACH; ++n) offer.fragments.a[n] = left(((const A*)a)[n]);
  for (int n = 0; n < 2 * EACH; ++n) offer.fragments.b[n] = right(((const B*)b)[n]);
  const Offer* lanes = meet_warp("mma", line, offer);
  for (int n = 0; n < 4; ++n) {
    int row = own_row() + n / 2 * 8, column = own_column() + n % 2;
    double sum = c[n];
#pragma GCC unroll 16
    for (int k = 0; k < 2 * HALF; ++k) {
      int holder = k % HALF / EACH;
      double factor = lanes[row % 8 * 4 + holder].fragments.a[(k / HALF * 2 + row / 8) * EACH + k % EACH];
      sum += factor * lanes[column * 4 + holder].fragments.b[k / HALF * EACH + k % EACH];
    }
    c[n] = sizeof(A) == 1 ? (Sum)(int64_t)sum : (Sum)sum;  // integers wrap
  }
}

unsigned short to_bfloat16(float value) {
  unsigned bits = bit_cast<unsigned>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace

float from_float16(unsigned short bits) {
  unsigned exponent = bits >> 10 & 31, fraction = bits & 1023;
  unsigned wide_exponent = exponent == 31 ? 255 : exponent + 127 - 15;
  float size = exponent ? bit_cast<float>(wide_exponent << 23 | fraction << 13) : fraction * 0x1p-24f;
  return bits >> 15 ? -size : size;
}

unsigned short to_float16(float value) {
  if (value != value) return 0x7fff;
  unsigned sign = bit_cast<unsigned>(value) >> 31 << 15;
  float size = __builtin_fabsf(value);
  if (size >= 65520) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | (unsigned)__builtin_nearbyintf(size * 0x1p24f);
  unsigned bits = bit_cast<unsigned>(size) - ((127 - 15) << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;  // ties go to even
}

void load_matrices(unsigned* m, const void* row, int line) {
  const Offer* rows = share_rows("ldmatrix", row, line);
  for (int n = 0; n < 4; ++n) {
    const unsigned short* ours = rows[8 * n + own_row()].row + own_column();
    m[n] = pair(ours[0], ours[1]);
  }
}

void load_transposed_matrices(unsigned* m, const void* row, int line) {
  const Offer* rows = share_rows("ldmatrix.trans", row, line);
  for (int n = 0; n < 4; ++n) {
    const Offer* ours = rows + 8 * n + own_column();
    m[n] = pair(ours[0].row[own_row()], ours[1].row[own_row()]);
  }
}

void multiply_float16(float* c, const unsigned* a, const unsigned* b, int line) {
  multiply(c, a, b, from_float16, from_float16, line);
}

void multiply_bfloat16(float* c, const unsigned* a, const unsigned* b, int line) {
  multiply(c, a, b, from_bfloat16, from_bfloat16, line);
}

float nearest_tf32(float x) { return to_tf32(bit_cast<unsigned>(x)); }

void multiply_tf32(float* c, const unsigned* a, const unsigned* b, int line) {
  multiply(c, a, b, to_tf32, to_tf32, line);
}

#define BYTES(left, right)                                                                     \
  void multiply_##left##_##right(int* c, const unsigned* a, const unsigned* b, int line) {     \
    multiply(c, a, b, plain<left##_t>, plain<right##_t>, line);                                \
  }
BYTES(int8, int8) BYTES(int8, uint8) BYTES(uint8, int8) BYTES(uint8, uint8)

void pair_float16(unsigned* to, const float* from) { *to = pair(to_float16(from[0]), to_float16(from[1])); }
void pair_bfloat16(unsigned* to, const float* from) { *to = pair(to_bfloat16(from[0]), to_bfloat16(from[1])); }

float decay(float x, float slope) {
  float result = __builtin_exp2f(x * (slope * 1.44269504f));
  return result < 0x1p-126f ? 0 : result;
}

}  // namespace emulator::ptx
