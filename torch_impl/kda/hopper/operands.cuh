// Blocks of 16 x 16 as the tensor cores take them: in bf16 for bf16 inputs, and in tf32 for fp16 ones. tf32 is as fine
// as fp16, and has the range of an fp32 state.
#pragma once
#include "problem.cuh"

constexpr bool TF32 = HALF;
constexpr int PARTS = TF32 ? 2 : 1;

// The right operand of a product x y^T: y's words, with the middle two swapped.
struct Right {
  Words parts[PARTS];

  template <class Tiles>
  DEVICE static Right load(Tiles* tiles, int row, int column) {
    Right x;
    EACH(h, PARTS) x.parts[h] = load_matrices(tiles[h].across(row, column));
    return x;
  }
};

struct Operand {
  Words parts[PARTS];

  DEVICE explicit Operand(const Block& x) {
    // Tensor cores truncate to tf32, and this removes the mean of that, as in tile_math.py. A conversion is slower.
    const auto bits = [&](int e) { return as_bits(x[e] * 1.00035f); };
    // Each part has eight columns. The order of the sum's terms is the one in which a lane holds them.
    EACH(h, PARTS) parts[h] = TF32 ? Words{bits(4 * h), bits(4 * h + 2), bits(4 * h + 1), bits(4 * h + 3)} : x.packed();
  }
  DEVICE operator Right() const {
    Right x;
    EACH(h, PARTS) x.parts[h] = {parts[h][0], parts[h][2], parts[h][1], parts[h][3]};
    return x;
  }
  // Each part takes the block at this row and 16-bit column of a tile or panel of its own.
  template <class Tiles>
  DEVICE void store(Tiles* tiles, int row, int column) const {
    EACH(h, PARTS) store_matrices(tiles[h].down(row, column), parts[h]);
  }
};

// sum += x y^T
DEVICE void add_product(Block& sum, const Operand& x, const Right& y) {
  EACH(h, PARTS) {
    const Words right = y.parts[h];
    if (TF32)
      EACH(n, 2) mma_tf32(sum.x + 4 * n, x.parts[h], right[2 * n], right[2 * n + 1]);
    else sum.add_product(x.parts[h], right);
  }
}

template <class Tiles>
DEVICE void store_transpose(const Operand& x, Tiles* tiles, int row, int column) {
  if (!TF32) return store_transposed(tiles->across(row, column), x.parts[0]);
  Block identity, transpose;  // No instruction transposes 32-bit numbers, but a product does.
  EACH(e, 8) identity[e] = row_of(e) == column_of(e);
  add_product(transpose, Operand(identity), x);
  Operand(transpose).store(tiles, row, column);
}
