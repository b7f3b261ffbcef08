// Blocks of 16 x 16 that lie in memory as fp32, and their products. The build defines PRODUCTS, which is 1 for the
// accuracy of tf32, and 3 for that of fp32.
#pragma once
#include "panel.cuh"
#include "tiles.cuh"

// 32 x 32 numbers in shared memory. To a bulk copy, each is two of 16 bits.
struct Square : Strips<SIDE, 32> {
  DEVICE static u32 offset(u32 row, u32 column) { return 128 * row + (4 * column ^ row % 8 * 16); }
  // The number that lies so many rows and columns on from the one at `first`. No bit may be set in both positions.
  DEVICE char* on_from(u32 first, u32 rows, u32 columns) {
    return (char*)this + (first ^ offset(rows, columns) % 128) + 128 * rows;
  }

  // Here rows and columns count blocks.
  DEVICE Block block(int row, int column) {
    const u32 first = offset(row_of(0), column_of(0));
    Block x;
    EACH(w, 4) {
      const auto two = at<Vec<float, 2>>(on_from(first, 16 * row + rows_on(2 * w), 16 * column + columns_on(2 * w)));
      x[2 * w] = two[0], x[2 * w + 1] = two[1];
    }
    return x;
  }
  DEVICE Block transpose(int row, int column) {
    const u32 first = offset(column_of(0), row_of(0));
    Block x;
    EACH(e, 8) x[e] = at<float>(on_from(first, 16 * row + columns_on(e), 16 * column + rows_on(e)));
    return x;
  }
};

// A block on its way from one warp to another, in the order in which the lanes hold it.
struct Parcel {
  Floats halves[2][32];

  DEVICE void put(const Block& x) {
    EACH(h, 2) halves[h][lane()] = four_of(x, h);
  }
  DEVICE Block get() const { return joined(halves[0][lane()], halves[1][lane()]); }
};

// A block in tf32, and what that leaves out. The factor removes the mean error of truncating, as in tile_math.py.
struct Split {
  u32 high[8], low[8];

  DEVICE Split(const Block& x) {
    EACH(e, 8) {
      high[e] = as_bits(x[e] * 1.00035f) & (PRODUCTS > 1 ? 0xffffe000 : ~0u);
      low[e] = as_bits(x[e] - as_float(high[e]));
    }
  }
};

// A sum of products x y^T. The tensor cores truncate a total whenever they add to it, so small terms have their own.
struct Sum {
  Block large, small;

  // The order of the terms is the one in which a lane holds them.
  DEVICE static void add(Block& total, const u32* x, const u32* y) {
    EACH(h, 2)
      EACH(n, 2) {
        const Words left = {x[4 * h], x[4 * h + 2], x[4 * h + 1], x[4 * h + 3]};
        mma_tf32(total.x + 4 * n, left, y[4 * h + 2 * n], y[4 * h + 2 * n + 1]);
      }
  }
  DEVICE void add_product(const Split& x, const Split& y) {
    add(large, x.high, y.high);
    if (PRODUCTS > 1) add(small, x.low, y.high), add(small, x.high, y.low);
  }
  DEVICE Block total() const {
    Block x = large;
    if (PRODUCTS > 1)
      EACH(e, 8) x[e] += small[e];
    return x;
  }
};
