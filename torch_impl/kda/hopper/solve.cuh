// X = (I + A)^-1 for a strictly lower fp32 tile [C, C], by substitution. A warp takes a row of blocks.
#pragma once
#include "tiles.cuh"

// Replace the diagonal block at row `top` by its own inverse, with `finish` applied to each entry.
// A lane takes a column.
template <int ROWS, int BYTES, class Finish>
DEVICE void invert_diagonal(Tile<ROWS, BYTES>& A, int top, Finish finish) {
  float x[16];
  EACH(i, 16) {
    x[i] = i == lane();
    EACH(piece, (i + 3) / 4) {
      const Floats row = at<Floats>(A.rows[top + i], top / 4 + piece);
      EACH(j, 4)
        if (4 * piece + j < i) x[i] -= row[j] * x[4 * piece + j];
    }
  }
  sync_warp();
  if (lane() < 16)
    EACH(i, 16) at<float>(A.rows[top + i], top + lane()) = finish(x[i]);
}

// sum += left A[row, column], for a block of A. The order of the terms is the one in which a lane holds `left`.
DEVICE void add_in_tf32(Block& sum, const Block& left, Tile<C>& A, int row, int column) {
  EACH(h, 2) {
    const auto bits = [&](int e) { return as_bits(to_tf32(left[4 * h + e])); };
    const Words a = {bits(0), bits(2), bits(1), bits(3)};
    EACH(n, 2) {
      const auto right = [&](int e) {
        return at<u32>(A.rows[16 * row + column_of(4 * h + e)], 16 * column + row_of(2 * n));
      };
      mma_tf32(sum.x + 4 * n, a, right(0), right(1));
    }
  }
}

// Row `block` of X, once all diagonal blocks are inverted: X (I + A) = I, from right to left. X starts as zeros.
DEVICE void invert_row(Block* X, Tile<C>& A, int block) {
  Block rest[BLOCKS];  // of the identity, less the terms so far
  EACH(b, BLOCKS)
    EACH(e, 8) rest[b][e] = b == block && row_of(e) == column_of(e);
  EACH(done, BLOCKS) {
    const int b = BLOCKS - 1 - done;
    if (b > block) continue;
    add_in_tf32(X[b], rest[b], A, b, b);
    EACH(earlier, b) add_in_tf32(rest[earlier], X[b] * -1, A, b, earlier);
  }
}
