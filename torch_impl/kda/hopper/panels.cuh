// A layout from which the tensor cores read an operand in place. Its addresses take more work than a tile's.
#pragma once
#include "tiles.cuh"

// Rows in strips of 64 16-bit columns. Each row of a strip has its eight pieces in an order of its own, so that
// eight rows cover all banks. The hardware calls this a 128-byte swizzle.
template <int COLUMNS, int ROWS = 32>
struct alignas(1024) Panel {
  static constexpr int PIECES = COLUMNS / 8;
  Words pieces[COLUMNS / 64][ROWS][8];

  // These three are as a tile's.
  DEVICE void* piece(u32 row, u32 index) { return &pieces[index / 8][row][(index ^ row) % 8]; }
  DEVICE void* down(u32 row, u32 column) { return piece(row + lane() % 16, column / 8 + lane() / 16); }
  DEVICE void* across(u32 row, u32 column) {
    return piece(row + lane() % 8 + lane() / 16 * 8, column / 8 + lane() / 8 % 2);
  }
  // For a product: 16 columns of all rows.
  DEVICE u32 columns(int left) const { return piece_number(this) + left / 64 * ROWS * 8 + left % 64 / 8; }
};
