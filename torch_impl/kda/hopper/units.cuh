// The units of a chunk's blocks in fp16: see scaled.py. Each warp reports the largest entry that it holds. After the
// next `sync_block`, all know the unit.
#pragma once
#include "prepare.cuh"

// With the norm, the gate and beta's sigmoid all in the kernel, no entry is above 2, or 2 |scale| in the blocks of q.
constexpr bool MEASURES = HALF && !ALL_ACTIVATIONS;

// The largest magnitude in each of four places.
DEVICE Floats larger(Floats x, Floats y) {
  EACH(d, 4) x[d] = fmaxf(fabsf(x[d]), fabsf(y[d]));
  return x;
}
DEVICE Floats larger(Floats x, const Block& y) { return larger(larger(x, four_of(y, 0)), four_of(y, 1)); }
template <int COUNT, class Entries>
DEVICE Floats largest_of(const Entries (&x)[COUNT]) {
  Floats largest = {};
  EACH(i, COUNT) largest = larger(largest, x[i]);
  return largest;
}

// An infinity would set a unit in which all other tokens are zero. Times zero it is a NaN, which fmaxf passes over.
DEVICE float largest_in_warp(Floats x) {
  float largest = 0;
  EACH(d, 4) largest = fmaxf(largest, x[d] + 0 * x[d]);
  EACH(bit, 5) largest = fmaxf(largest, exchange(largest, 1 << bit));
  return largest;
}

// The unit and its inverse stay normal numbers.
DEVICE float unit_for(float largest) { return as_float(as_bits(fmaxf(largest, 0x1p-95f)) & 0x7f800000) * 0x1p-14f; }
DEVICE float inverse_of(float unit) { return as_float((254 << 23) - as_bits(unit)); }

DEVICE void Warp::report(int which, Floats largest) const {
  if (MEASURES) rests().largest[which][block] = largest_in_warp(largest);
}

DEVICE float Warp::unit(int which) const {
  if (!HALF) return 1;
  if (!MEASURES) return unit_for(which == Q_IN || which == AQK ? 2 * fabsf(p.scale) : 2);
  const Floats x = rests().largest[which];
  return unit_for(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])));
}
DEVICE float Warp::lift(int which) const { return HALF ? inverse_of(unit(which)) : 1; }

// A recurrence that diverges by 2^39 leaves no digit of the chunk's first tokens. They must be NaN, and not just wrong.
DEVICE void Warp::store_units() const {
  if (threadIdx.x > INVERSE) return;
  args.units[c.block * (INVERSE + 1) + threadIdx.x] = unit(INVERSE) > 0x1p24f ? as_float(~0u) : unit(threadIdx.x);
}
