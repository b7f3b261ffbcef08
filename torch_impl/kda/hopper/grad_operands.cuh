// The operands of the backward through the scores. They need the range of fp32, so fp16 inputs take tf32.
#pragma once
#include "problem.cuh"

constexpr int SCORE_DTYPE = HALF ? FP32 : BF16, SCORE_BYTES = HALF ? 4 * C : 2 * C;  // of dAqk and dAkk, and of a row

// A block of dAqk or dAkk, as the right operand.
struct ScoreGradients {
  Words parts[HALF ? 2 : 1];  // in tf32, one for each eight columns of the product

  DEVICE ScoreGradients(Tile<C, SCORE_BYTES>& tile, int row, int column) {
    if (!HALF) parts[0] = load_matrices(tile.across(row, column));
    else
      EACH(w, 4) {
        const auto x = at<Vec<float, 2>>(tile.rows[row + row_of(w & 2)], (column + column_of(w % 2 * 4)) / 2);
        EACH(i, 2) parts[w / 2][w % 2 * 2 + i] = as_bits(to_tf32(x[i]));
      }
  }
  // With zeros, except where `keeps(row, column)`.
  template <class Keeps>
  DEVICE ScoreGradients only(Keeps keeps) const {
    ScoreGradients x = *this;
    EACH(w, 4) {
      const auto mask = [&](int i) { return keeps(row_of(w & 2), column_of(w % 2 * 4 + i)) ? ~0u : 0; };
      if (HALF)
        EACH(i, 2) x.parts[w / 2][w % 2 * 2 + i] &= mask(i);
      else x.parts[0][w] &= mask(0) >> 16 | mask(1) << 16;
    }
    return x;
  }
};

// A block of decayed q or k, as the left operand. Its entries are what the tensor cores see.
struct Decayed {
  Words parts[HALF ? 2 : 1];  // in tf32, one for each eight terms of the sum

  Decayed() = default;
  DEVICE explicit Decayed(const Block& x) {
    if (!HALF) parts[0] = x.packed();
    else
      EACH(e, 8) parts[e / 4][place(e)] = as_bits(to_tf32(x[e]));
  }
  DEVICE static int place(int e) { return e % 2 * 2 + half_holding(e); }
  DEVICE float operator[](int e) const {
    return HALF ? as_float(parts[e / 4][place(e)]) : half_of(parts[0][e / 2], e % 2);
  }
};

DEVICE void add_product(Block& sum, const Decayed& x, const ScoreGradients& y) {
  if (!HALF) return sum.add_product(x.parts[0], y.parts[0]);
  EACH(h, 2)
    EACH(n, 2) mma_tf32(sum.x + 4 * n, x.parts[h], y.parts[n][2 * h], y.parts[n][2 * h + 1]);
}
