// The unit in which wgmma.cuh copies and multiplies.
#pragma once

#include "ptx.cuh"

constexpr int SIDE = 64;  // of a panel
constexpr int PIECE = 8;  // bf16 values in 16 bytes

// A square of bf16 in shared memory. The pieces of each row are swizzled, as bulk copies and wgmma have them.
struct alignas(1024) Panel {
  Words pieces[SIDE][SIDE / PIECE];
  DEVICE Words& piece(int row, int index) { return pieces[row][index ^ row % 8]; }
  // For a product: where that slice of 16 terms starts, if its sum runs along the rows or down the columns.
  DEVICE u32 columns(int slice) const { return piece_number(this) + slice * 2; }
  DEVICE u32 rows(int slice) const { return piece_number(this) + slice * 16 * (SIDE / PIECE); }
};
