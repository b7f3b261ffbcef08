// Decays between tokens as two factors, so that scores are plain products. All exponents are to base 2.
//
// With L the running sum of the gates inside a block of 16 tokens, a token that reads takes 2^(row + L), and one that
// is read takes 2^(column - L). The offsets centre both on 1, and are chosen so that going on to the next block is a
// multiplication by a whole power of two. That is exact, so one rounded copy of an operand serves every pair of blocks.
//
// A block that decays by more than 2^REACH is steep. Its factors still serve pairs with another block, but the pairs
// inside it need the exact path.
#pragma once
#include "ptx.cuh"

constexpr float REACH = 120;

// One channel's walk over the blocks.
struct Frame {
  float row, column;
  float step;   // the exponent from the previous block's columns to this block's rows: a whole number
  float start;  // likewise from the start of the chunk
  float end;    // from this block's columns to its own end
  bool steep;
  float whole = 0, fraction = 0, column_lift = 0;  // The gates so far sum to whole + fraction.

  DEVICE void enter(float block_total) {
    const float sum = fraction + block_total, fall = rintf(sum);
    const float lift = fminf(-fall, REACH), row_lift = floorf(lift / 2);
    steep = -fall > REACH;
    step = -row_lift - column_lift;
    start = whole - row_lift;
    column_lift = lift - row_lift;
    row = row_lift + fraction;
    column = (fall + column_lift) - fraction;
    whole += fall;
    fraction = sum - fall;
    end = fraction - column_lift;
  }
};
