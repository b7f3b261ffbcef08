// The multiplying warps, and the roles of all.
#pragma once

#include "held.cuh"

// Starts the products of `count` slices, and waits for those of the step before. Each count has code of its own: ptxas
// would wait for every product that lies behind a branch.
template <bool A_TRANSPOSED, bool B_TRANSPOSED, int MOST>
DEVICE void multiply_step(float* total, const Stage& stage, int team, int first, int count, bool adds) {
  if constexpr (MOST > 0) {
    if (count == MOST) {
      begin_products();
      EACH(i, MOST)
        start_wide_product<A_TRANSPOSED, B_TRANSPOSED>(total, stage.a + team, stage.b, MOST == SLICES ? i : first + i,
                                                       adds || i > 0);
      end_products_and_finish_earlier();
    } else {
      multiply_step<A_TRANSPOSED, B_TRANSPOSED, MOST - 1>(total, stage, team, first, count, adds);
    }
  }
}

// `corner_of(tile, n)` gives the epilogue's `Corner` for the program's nth tile.
template <bool A_TRANSPOSED, bool B_TRANSPOSED, class Epilogue, class CornerOf>
DEVICE void multiply_tiles(Epilogue epilogue, CornerOf corner_of) {
  const int team = uniform(threadIdx.x / 128);  // which 64 rows
  Held<Epilogue> held = {epilogue};
  Ring ring;
  float total[COLUMNS / 2];
  u32 n = 0;
  int steps, height;
  typename Epilogue::Corner corner;
  const auto read_tile = [&] {
    const Tile tile = shared().tiles.read(n);
    steps = uniform(tile.steps);
    if (!steps) return;
    height = uniform(tile.height);
    corner = corner_of(tile, n);
    shared().tiles.release(n++);
  };
  for (read_tile(); steps;) {
    const bool has_rows = height > SIDE * team;
    UNROLLED(1)
    for (int step = 0; step < steps; ++step) {
      ring.wait_until_filled();
      const int first = uniform(ring.slices().first), count = has_rows ? uniform(ring.slices().count) : 0;
      multiply_step<A_TRANSPOSED, B_TRANSPOSED, SLICES>(total, ring.stage(), team, first, count, step > 0);
      if (step > 0) ring.release_last();
      ++ring.step;
      held.write_due(step + 1, steps);
    }
    const typename Epilogue::Corner finished = corner;
    read_tile();  // The last products are still running.
    finish_products();
    ring.release_last();
    EACH(i, COLUMNS / 16) pin(total + 8 * i);
    if (has_rows) held.take(total, finished);
  }
  held.write_rest();
}

// Gives each warp its role.
template <class Multiply, class Schedule, class Copy, class Gather>
DEVICE void take_roles(Multiply multiply, Schedule schedule, Copy copy, Gather gather) {
  let_the_next_kernel_start();
  set_up_barriers();
  wait_for_the_kernel_before();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < MULTIPLYING_WARPS) {
    take_registers<224>();
    multiply();
  } else {
    give_registers<56>();
    if (warp == SCHEDULING_WARP) {
      schedule();
    } else if (warp == COPYING_WARP) {
      copy();
    } else if (warp < FIRST_GATHERING_WARP + GATHERING_WARPS) {
      gather();
    }
  }
  if (CLUSTER > 1) sync_cluster();
}
