// What emulated kernels call in the runtime. Every model's kernels include this, so it stays light.
#pragma once
#include <stdint.h>

namespace emulator {

constexpr int WARP = 32;

// An argument of a packed function, laid out as TVMFFIAny.
struct Value {
  static constexpr int32_t REAL = 3, POINTER = 4;
  int32_t type, padding;
  union {
    int64_t integer;
    double real;
    void* pointer;
  };
  template <class T> operator T*() const { return (T*)pointer; }
  template <class T> operator T() const { return type == REAL ? (T)real : (T)integer; }
};

struct Entry {
  const char *name, *parameter_names;
  const char* kinds;  // of the parameters: pointer, float, double, long or int, by their first letters
  int most_threads;
  void (*kernel)();
};

// `values` are the kernel's parameters, then the grid, the block and, if any, the shared bytes.
void launch(const Entry& entry, const Value* values, int count);

struct Index {
  unsigned x, y, z;
};

// None of these changes while a thread lives.
[[gnu::const]] Value parameter(int position);
[[gnu::const]] Index thread_index(), block_index(), block_size(), grid_size();
[[gnu::const]] void* shared_memory();

enum Access { READ, WRITE, ATOMIC };

// Each returns only if the access may be carried out.
void check_access(const void* address, unsigned bytes, Access access);
void check_row_read(const void* address, unsigned bytes);
void copy_vector(void* to, const void* from, unsigned bytes);
void copy_later(void* to, const void* from, unsigned bytes, bool inside);
void await_groups(unsigned pending);
void atomic_add(float* address, float value, float* old);
void atomic_add(double* address, double value, double* old);

// What one lane hands to its warp.
union Offer {
  unsigned char bytes[8];
  unsigned short row[8];
  struct {
    float a[16], b[8];
  } fragments;
};

// Wait until the whole warp is at this operation, and return the offer of each lane.
const Offer* meet_warp(const char* operation, int line, const Offer& offer);
void shuffle_xor(unsigned members, void* value, unsigned bytes, int mask, int line);
void barrier(int line);
[[noreturn]] void trap();

// The inline PTX of the prelude.
namespace ptx {
float from_float16(unsigned short bits);
unsigned short to_float16(float value);
void load_matrices(unsigned* m, const void* row, int line = __builtin_LINE());
void load_transposed_matrices(unsigned* m, const void* row, int line = __builtin_LINE());
void multiply_float16(float* c, const unsigned* a, const unsigned* b, int line = __builtin_LINE());
void multiply_bfloat16(float* c, const unsigned* a, const unsigned* b, int line = __builtin_LINE());
float nearest_tf32(float x);
void multiply_tf32(float* c, const unsigned* a, const unsigned* b, int line = __builtin_LINE());
void multiply_int8_int8(int* c, const unsigned* a, const unsigned* b, int line = __builtin_LINE());
void multiply_int8_uint8(int* c, const unsigned* a, const unsigned* b, int line = __builtin_LINE());
void multiply_uint8_int8(int* c, const unsigned* a, const unsigned* b, int line = __builtin_LINE());
void multiply_uint8_uint8(int* c, const unsigned* a, const unsigned* b, int line = __builtin_LINE());
void pair_float16(unsigned* to, const float* from);
void pair_bfloat16(unsigned* to, const float* from);
float decay(float x, float slope = 1);
void close_copies();
template <int bytes> void copy_later(void* to, const void* from, bool inside) {
  emulator::copy_later(to, from, bytes, inside);
}
template <int pending> void await_copies() { await_groups(pending); }

// The form of one wgmma. Its types are spelt as in PTX.
struct GroupForm {
  int columns;
  const char *left, *right;
  bool left_is_transposed, right_is_transposed;
};
uint64_t described(const void* start, int pitch, int slab);
void group_product(GroupForm form, void* c, uint64_t a, uint64_t b, bool adds, int line = __builtin_LINE());
void group_product(GroupForm form, void* c, const unsigned* a, uint64_t b, bool adds, int line = __builtin_LINE());
void close_products();
void await_product_groups(unsigned pending);
template <int pitch, int slab> uint64_t describe(const void* start) { return described(start, pitch, slab); }
template <int pending> void await_products() { await_product_groups(pending); }
template <int count> void pin(void*) {}
inline void publish_operands() {}
inline void open_products() {}
}  // namespace ptx

template <class To, class From> To bit_cast(From from) {
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

}  // namespace emulator
