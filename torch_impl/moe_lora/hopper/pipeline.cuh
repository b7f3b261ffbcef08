// A persistent matrix product, in tiles of 128 rows by 256 columns. One program stays on each multiprocessor.
//
// Its warps have four roles. One draws the next tile and describes it as a `Tile`. One starts the bulk copies, and two
// gather the operand whose rows are tokens. Eight multiply, in two groups of 64 rows. Each tile is summed by one
// program in a fixed order, so its bits do not depend on who drew it.
#pragma once

#include "wgmma.cuh"

constexpr int ROWS = 128, COLUMNS = 256, STAGES = 4, BAND = 16, TILES_AHEAD = 2;
constexpr int SLICE = 16, SLICES = SIDE / SLICE;  // A step of the sum has 64 terms, and one instruction takes a slice.
constexpr int MULTIPLYING_WARPS = 8, GATHERING_WARPS = GATHERED ? 2 : 0, THREADS = 384;
constexpr int GATHERED_AT_ONCE = 8;  // rows
constexpr int FIRST_GATHERING_WARP = 8, SCHEDULING_WARP = 10, COPYING_WARP = 11;

DEVICE int rank() { return blockIdx.x % CLUSTER; }
DEVICE int lesser(int a, int b) { return a < b ? a : b; }
DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

struct Tile {
  int steps;               // 0 once no tile is left
  int expert, start, end;  // The last two bound its places.
  int row, column;         // of its corner
  int height;              // how many of its rows exist
  bool twinned;            // whether the cluster's other tile has the same expert and columns
};
struct Stage {
  Panel a[ROWS / SIDE], b[COLUMNS / SIDE];
};
struct Slices {
  int first, count;
};

// Items that one warp posts, and that several read in the same order. Each warp counts them for itself.
template <class Item, int SLOTS>
struct Channel {
  Item items[SLOTS];
  Barrier posted[SLOTS], taken[SLOTS];

  DEVICE void set_up(int readers) {
    EACH(i, SLOTS) {
      posted[i].expect(1);
      taken[i].expect(readers);
    }
  }
  DEVICE Item& room_for(u32 n) {
    if (n >= SLOTS) wait_for(taken[n % SLOTS], n / SLOTS - 1);
    return items[n % SLOTS];
  }
  DEVICE void post(u32 n) { arrive(posted[n % SLOTS]); }
  DEVICE const Item& read(u32 n) {
    wait_for(posted[n % SLOTS], n / SLOTS);
    return items[n % SLOTS];
  }
  DEVICE void release(u32 n) { arrive(taken[n % SLOTS]); }
};

struct alignas(64) Shared {
  Slices slices[STAGES];  // those of a stage that hold more than zeros
  Barrier filled[STAGES], emptied[STAGES];
  Channel<Tile, TILES_AHEAD> tiles;
  Barrier wanted;  // A round ends when the cluster's copying warps are about to need other tiles.
  Barrier drawn;   // A round ends when the first program's ticket has reached the second.
  Words ticket;
};

// Shared memory holds the stages, then `Shared`, and then what a kernel has of its own.
DEVICE Stage* stages() { return (Stage*)shared_memory(); }
DEVICE Shared& shared() { return at<Shared>(stages() + STAGES); }
template <class T>
DEVICE T& own_memory() {
  static_assert(STAGES * sizeof(Stage) + sizeof(Shared) + sizeof(T) <= SHARED_BYTES);
  return at<T>(&shared() + 1);
}

DEVICE void set_up_barriers() {
  if (threadIdx.x == 0) {
    EACH(i, STAGES) {
      shared().filled[i].expect(1 + 32 * GATHERING_WARPS);
      shared().emptied[i].expect(CLUSTER * MULTIPLYING_WARPS);
    }
    shared().tiles.set_up(MULTIPLYING_WARPS + 1 + GATHERING_WARPS);
    shared().wanted.expect(CLUSTER);
    shared().drawn.expect(1);
  }
  finish_writing();
  sync_cluster();
}

// One warp's place in the ring of stages.
struct Ring {
  u32 step = 0;
  DEVICE Stage& stage() { return stages()[step % STAGES]; }
  DEVICE Slices& slices() { return shared().slices[step % STAGES]; }
  DEVICE Barrier& filled() { return shared().filled[step % STAGES]; }
  DEVICE void wait_until_filled() { wait_for(filled(), step / STAGES); }
  DEVICE void wait_until_emptied() {
    if (step >= STAGES) wait_for(shared().emptied[step % STAGES], step / STAGES - 1);
  }
  DEVICE void release_last() { (CLUSTER > 1 ? arrive_in_all : arrive)(shared().emptied[(step - 1) % STAGES]); }
};

// The tiles are drawn and not dealt, since they differ in cost and another kernel may hold a multiprocessor. A
// program's first ticket is its own number, and it draws once for each ticket that names a tile.
struct Tickets {
  int tiles, programs;
  u32* counter;
  DEVICE int draw() const { return lane() == 0 ? programs + draw_ticket(counter, tiles) : 0; }  // in the first lane
};

DEVICE void post_the_end(u32 n) {
  shared().tiles.room_for(n).steps = 0;
  shared().tiles.post(n);
}

// The copying warp fills the next stage: `copy(stage, barrier)` starts to copy that many bytes.
template <class Copy>
DEVICE void fill(Ring& ring, u32 bytes, Slices slices, Copy copy) {
  ring.wait_until_emptied();
  if (lane() == 0) ring.slices() = slices;
  arrive_expecting(ring.filled(), bytes);
  if (lane() == 0) copy(ring.stage(), ring.filled());
  ++ring.step;
}

// For the copying and the gathering warps: calls `load(ring, tile, n)` for the program's nth tile. That must release
// it.
template <class Load>
DEVICE void for_each_tile(Load load) {
  Ring ring;
  for (u32 n = 0;; ++n) {
    const Tile tile = shared().tiles.read(n);
    if (!tile.steps) break;
    load(ring, tile, n);
  }
  end_copy_group();
  finish_copies<0>();
}

// The gathering warps copy 8 rows of a panel at once. This thread takes one piece of one of them. Each keeps its
// addresses in registers of their own, since a copy holds up whatever would overwrite its address.
DEVICE int gathering_row() { return threadIdx.x % 64 / 8; }
DEVICE int gathering_column() { return threadIdx.x % 8 * PIECE; }
// Where this thread's piece goes in turn i. The turns run on from one panel into the next.
DEVICE Words* gathering_target(Panel* panels, int i) {
  return panels->piece(gathering_row(), threadIdx.x % 8) + i * GATHERED_AT_ONCE * (SIDE / PIECE);
}

// The tiles of a grid are taken in bands of at most BAND rows, column by column. Those that run at once then share
// their operands in L2, however large the grid is.
struct Position {
  int down, across;
};
DEVICE Position in_bands(int index, int down, int across) {
  const int band = ceil_div(down, ceil_div(down, BAND));
  const int top = index / (band * across) * band, height = lesser(band, down - top), within = index - top * across;
  return {top + within % height, within / height};
}
