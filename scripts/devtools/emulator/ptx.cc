// The prelude's inline PTX, after the PTX ISA's fragment layouts for ldmatrix and mma.m16n8k16.
//
// Fragments are made of 8x8 matrices. Of each, lane n holds two neighbours in one register:
// columns 2 * (n % 4) and the next of row n / 4, the first in the low half.
#include <string.h>

#include "runtime.h"

namespace emulator::ptx {
namespace {

int lane() { return thread_index().x % WARP; }
int own_row() { return lane() / 4; }
int own_column() { return lane() % 4 * 2; }
int holder(int row, int column) { return row % 8 * 4 + column % 8 / 2; }

unsigned pair(unsigned short low, unsigned short high) { return low | (unsigned)high << 16; }
unsigned short half(const unsigned* registers, int n) { return registers[n / 2] >> n % 2 * 16; }
float from_bfloat16(unsigned short bits) { return bit_cast<float>((unsigned)bits << 16); }

const Offer* share_rows(const char* operation, const unsigned short* row, int line) {
  Offer offer;
  check_row_read(row, sizeof offer.row);
  memcpy(offer.row, row, sizeof offer.row);
  return meet_warp(operation, line, offer);
}

// a's matrices go down and then across; b's go along k, and each is held transposed.
void multiply(float* c, const unsigned* a, const unsigned* b, float (*widen)(unsigned short), int line) {
  Offer offer;
  for (int n = 0; n < 8; ++n) offer.fragments.a[n] = widen(half(a, n));
  for (int n = 0; n < 4; ++n) offer.fragments.b[n] = widen(half(b, n));
  const Offer* lanes = meet_warp("mma", line, offer);
  for (int n = 0; n < 4; ++n) {
    int row = own_row() + n / 2 * 8, column = own_column() + n % 2;
    double sum = c[n];
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) {
      double left = lanes[holder(row, k)].fragments.a[k / 8 * 4 + row / 8 * 2 + k % 2];
      sum += left * lanes[holder(column, k)].fragments.b[k / 8 * 2 + k % 2];
    }
    c[n] = sum;
  }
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

void load_matrices(unsigned* m, const unsigned short* row, int line) {
  const Offer* rows = share_rows("ldmatrix", row, line);
  for (int n = 0; n < 4; ++n) {
    const unsigned short* ours = rows[8 * n + own_row()].row + own_column();
    m[n] = pair(ours[0], ours[1]);
  }
}

void load_transposed_matrices(unsigned* m, const unsigned short* row, int line) {
  const Offer* rows = share_rows("ldmatrix.trans", row, line);
  for (int n = 0; n < 4; ++n) {
    const Offer* ours = rows + 8 * n + own_column();
    m[n] = pair(ours[0].row[own_row()], ours[1].row[own_row()]);
  }
}

void multiply_float16(float* c, const unsigned* a, const unsigned* b, int line) {
  multiply(c, a, b, from_float16, line);
}

void multiply_bfloat16(float* c, const unsigned* a, const unsigned* b, int line) {
  multiply(c, a, b, from_bfloat16, line);
}

}  // namespace emulator::ptx
