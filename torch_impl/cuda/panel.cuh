// The layout in which bulk copies move an operand, and from which wgmma reads it in place.
#pragma once

#include "ptx.cuh"

constexpr int SIDE = 64;  // columns of a strip
constexpr int PIECE = 8;  // 16-bit values in 16 bytes

// Rows in shared memory, cut into strips. Each row of a strip has its eight pieces in an order of its own, so that
// eight rows cover all banks. The hardware calls this a 128-byte swizzle.
template <int COLUMNS, int ROWS>
struct alignas(1024) Strips {
  static constexpr int PIECES = COLUMNS / PIECE;  // in a row
  Words pieces[COLUMNS / SIDE][ROWS][8];

  DEVICE Words* piece(u32 row, u32 index) { return &pieces[COLUMNS > SIDE ? index / 8 : 0][row][(index ^ row) % 8]; }
  // What this lane gives `load_matrices` for the block of 16 x 16 at a row and a column. Its four quarters come down
  // the rows first, or across the columns first.
  DEVICE Words* down(u32 row, u32 column) { return piece(row + lane() % 16, column / 8 + lane() / 16); }
  DEVICE Words* across(u32 row, u32 column) {
    return piece(row + lane() % 8 + lane() / 16 * 8, column / 8 + lane() / 8 % 2);
  }
  // For a product: where that slice of 16 terms starts, if its sum runs along the rows or down the columns.
  DEVICE u32 columns(int slice) const {
    return piece_number(this) + (COLUMNS > SIDE ? slice / 4 * ROWS * 8 + slice % 4 * 2 : slice * 2);
  }
  DEVICE u32 rows(int slice) const { return piece_number(this) + slice * 16 * 8; }
};
using Panel = Strips<SIDE, SIDE>;
