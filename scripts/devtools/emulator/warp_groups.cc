// Hopper's wgmma, after the PTX ISA's matrix descriptors and its canonical layouts in shared memory.
//
// A product is computed as late as it may be. So sums that are read too soon, and operands that are
// overwritten too soon, give wrong results or a race.
#include <string.h>

#include <utility>

#include "state.h"

namespace emulator::ptx {
namespace {

int element_bytes(const char* type) { return type[1] == '8' ? 1 : type[0] == 't' ? 4 : 2; }

float element(const char* type, const void* place) {
  if (element_bytes(type) == 1) return type[0] == 's' ? *(const int8_t*)place : *(const uint8_t*)place;
  if (element_bytes(type) == 4) return bit_cast<float>(*(const unsigned*)place & ~0x1fffu);
  unsigned short bits = *(const unsigned short*)place;
  return type[0] == 'f' ? from_float16(bits) : bit_cast<float>((unsigned)bits << 16);
}

// Where a described matrix has the element that is `side` along its rows or columns, and `k` deep.
const char* place_in(uint64_t description, const char* type, bool is_transposed, int side, int k) {
  auto field = [&](int bit) { return (unsigned)(description >> bit & 0x3fff) * 16; };
  unsigned pitch = 256 >> (description >> 62), start = field(0), leading = field(16), stride = field(32);
  unsigned line = is_transposed ? k : side, within = (is_transposed ? side : k) * element_bytes(type);
  unsigned at = start + within / pitch * leading + line / 8 * stride + line % 8 * pitch + within % pitch;
  return (const char*)shared_memory() + (at ^ (at >> 3 & (pitch - 16)));
}

// Every chunk is read by some thread of the group, on behalf of them all.
void check_matrix(uint64_t description, const char* type, bool is_transposed, int sides) {
  bool was_counted = std::exchange(device.traffic.is_counted, false);
  int each = 16 / element_bytes(type);
  for (int chunk = device.running->number % (4 * WARP); chunk < 2 * sides; chunk += 4 * WARP) {
    int side = is_transposed ? chunk / 16 * each : chunk / 2, k = is_transposed ? chunk % 16 : chunk % 2 * each;
    check_row_read(place_in(description, type, is_transposed, side, k), 16);
  }
  device.traffic.is_counted = was_counted;
}

void check_operands(const Product& p) {
  if (p.left) check_matrix(p.left, p.form.left, p.form.left_is_transposed, 64);
  check_matrix(p.right, p.form.right, p.form.right_is_transposed, p.form.columns);
}

void complete(Product& p) {
  const GroupForm& form = p.form;
  int number = device.running->number, depth = 32 / element_bytes(form.left);
  check_operands(p);
  for (int half = 0; half < 2 && p.left; ++half)
    for (int k = 0, row = number / WARP % 4 * 16 + half * 8 + number % WARP / 4; k < depth; ++k)
      p.rows[half][k] = element(form.left, place_in(p.left, form.left, form.left_is_transposed, row, k));
  for (int n = 0; n < form.columns / 4; ++n) {
    double sums[2] = {};
    for (int k = 0, column = n / 2 * 8 + number % 4 * 2 + n % 2; k < depth; ++k) {
      double factor = element(form.right, place_in(p.right, form.right, form.right_is_transposed, column, k));
      sums[0] += p.rows[0][k] * factor, sums[1] += p.rows[1][k] * factor;
    }
    for (int half = 0; half < 2; ++half) {
      int slot = n / 2 * 4 + half * 2 + n % 2;
      if (depth == 32) ((unsigned*)p.sums)[slot] = (p.adds ? ((unsigned*)p.sums)[slot] : 0) + (int64_t)sums[half];
      else ((float*)p.sums)[slot] = (p.adds ? ((float*)p.sums)[slot] : 0) + sums[half];
    }
  }
}

void start(const Product& product) {
  check_operands(product);
  device.running->products.push_back(product);
}

}  // namespace

uint64_t described(const void* start, int pitch, int slab) {
  uint64_t swizzle = pitch == 128 ? 1 : pitch == 64 ? 2 : 3, at = (const char*)start - (const char*)shared_memory();
  return swizzle << 62 | 8ull * pitch / 16 << 32 | slab / 16 << 16 | at / 16;
}

void group_product(GroupForm form, void* c, uint64_t a, uint64_t b, bool adds, int line) {
  meet_warp("wgmma", line, Offer());
  start({form, c, a, b, adds, device.running->closed_products});
}

void group_product(GroupForm form, void* c, const unsigned* a, uint64_t b, bool adds, int line) {
  Offer offer;
  for (int n = 0; n < 8; ++n) offer.fragments.a[n] = element(form.left, (const unsigned short*)a + n);
  const Offer* quad = meet_warp("wgmma", line, offer) + device.running->number % WARP / 4 * 4;
  Product product = {form, c, 0, b, adds, device.running->closed_products};
  for (int half = 0; half < 2; ++half)
    for (int k = 0; k < 16; ++k) product.rows[half][k] = quad[k % 8 / 2].fragments.a[(k / 8 * 2 + half) * 2 + k % 2];
  start(product);
}

void close_products() { ++device.running->closed_products; }

void await_product_groups(unsigned pending) {
  std::vector<Product>& products = device.running->products;
  auto product = products.begin();
  for (; product != products.end() && product->group + pending < device.running->closed_products; ++product)
    complete(*product);
  products.erase(products.begin(), product);
}

}  // namespace emulator::ptx
