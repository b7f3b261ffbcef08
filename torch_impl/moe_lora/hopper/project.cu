// Each expert's rows times its weights, plus low B^T for an adapter: what `project_kernel` computes.
//
// GATHERED: the rows are tokens, and results go by place. Otherwise rows come by place, and results go by pair.
// TRANSPOSED: in the weights and in B, the axis of the columns is the dense one.
// EPILOGUE: one of those below. Every size is an argument, so one binary serves all models.
#include "activation.cuh"
#include "multiply.cuh"

static_assert(CLUSTER == 2);

#define STORE 0
#define ACTIVATE 1
#define ACTIVATE_BACK 2
#if EPILOGUE == STORE
using Epilogue = Store;
#elif EPILOGUE == ACTIVATE
using Epilogue = Activate;
#else
using Epilogue = ActivateBack;
#endif
constexpr bool WEIGHS = EPILOGUE == ACTIVATE_BACK, NEEDS_PAIRS = WEIGHS || !GATHERED;
constexpr bool GATED = EPILOGUE == ACTIVATE;  // Two projections read the same rows, and fill half of a tile each.
constexpr int TILE_WIDTH = GATED ? COLUMNS / 2 : COLUMNS;  // in columns of the result

struct Projection {
  TensorMap rows, W, low, B;
};
struct Arguments {
  Projection one, two;  // Unless GATED, the second has rows of its own, and is added to the first.
  i64 projections, rank_one, rank_two, N, D, P;
  const u16* x;  // the rows, if GATHERED
  i64 x_stride;
  const int *tokens, *pairs;
  const float* weights;
  const int *bounds, *tiles, *tiles_used;
  u32* tickets;
  u16 *out, *gates, *ups;
  u16 *d_ups, *weighted;  // These three are for ACTIVATE_BACK, whose `out` is the gradient of gate.
  float* shares;
  i64 programs;
};

// What the scheduler has looked up for the rows of a tile. Shared memory has no room for what is not needed.
struct RowTable {
  Vec<int, ROWS / GATHERED_AT_ONCE> tokens[GATHERED ? GATHERED_AT_ONCE : 1];  // by gathering thread and turn
  int pairs[NEEDS_PAIRS ? ROWS : 1];
  float weights[WEIGHS ? ROWS : 1];
};
// ACTIVATE_BACK reads a table while it writes that tile, which ends two tiles after it was released.
constexpr int TABLES = WEIGHS ? TILES_AHEAD + 2 : TILES_AHEAD;
struct Memory {
  RowTable tables[TABLES];
  Epilogue::Memory of_epilogue;
};
DEVICE RowTable& table_of(u32 n) { return own_memory<Memory>().tables[n % TABLES]; }

DEVICE int tiles_across(const Arguments& a) { return ceil_div(a.N, TILE_WIDTH); }

// An expert's tiles have neighbouring numbers, so any number's row of the routing's table names the right expert.
DEVICE Tile tile_of(const Arguments& a, int number) {
  const int across = tiles_across(a), listed = number / across;
  const int expert = a.tiles[3 * listed], listed_start = a.tiles[3 * listed + 1], end = a.tiles[3 * listed + 2];
  const int first_place = a.bounds[2 * expert], first_listed = listed - (listed_start - first_place) / ROWS;
  const Position position = in_bands(number - first_listed * across, ceil_div(end - first_place, ROWS), across);
  const int start = first_place + position.down * ROWS;
  const int steps =
      (GATED ? 1 : a.projections) * ceil_div(a.D, SIDE) + ceil_div(a.rank_one, SIDE) + ceil_div(a.rank_two, SIDE);
  return {steps, expert, start, end, start, position.across * TILE_WIDTH, lesser(ROWS, end - start)};
}

// A ticket names neighbouring tiles, one for each program of the cluster. One past the last has no rows.
DEVICE void describe(const Arguments& a, int ticket, int tiles, Tile& described, RowTable& table) {
  const int number = CLUSTER * ticket + lane() % CLUSTER;
  Tile tile = tile_of(a, lesser(number, tiles - 1));
  const auto of = [](int program, int x) { return int(as_bits(from_lane(as_float(x), program))); };
  tile.twinned = of(0, tile.expert) == of(1, tile.expert) && of(0, tile.column) == of(1, tile.column);
  if (number >= tiles) tile.height = 0;
  if (lane() == rank()) described = tile;
  const int start = of(rank(), tile.start), end = of(rank(), tile.end);
  int tokens[ROWS / 32], pairs[ROWS / 32];
  float weights[ROWS / 32];
  EACH(i, ROWS / 32) {
    const int place = lesser(start + 32 * i + lane(), end - 1);
    if (GATHERED) tokens[i] = a.tokens[place];
    if (NEEDS_PAIRS) pairs[i] = a.pairs[place];
    if (WEIGHS) weights[i] = a.weights[place];
  }
  EACH(i, ROWS / 32) {
    const int row = 32 * i + lane();
    if (GATHERED) table.tokens[row % GATHERED_AT_ONCE][row / GATHERED_AT_ONCE] = tokens[i];
    if (NEEDS_PAIRS) table.pairs[row] = pairs[i];
    if (WEIGHS) table.weights[row] = weights[i];
  }
}

// A ticket is drawn only when it is needed, so that no program sits on a long tile while others have run out.
DEVICE int ticket_after(u32 n, const Tickets& tickets) {
  if (rank() > 0) {
    arrive_expecting(shared().drawn, sizeof(Words));
    wait_for(shared().drawn, n);
    return shared().ticket[0];
  }
  wait_for(shared().wanted, n);
  const int ticket = uniform(tickets.draw());
  if (lane() == 0) shared().ticket[0] = ticket;
  finish_writing();
  if (lane() == 0) send(1, &shared().ticket, &shared().ticket, sizeof(Words), shared().drawn);
  return ticket;
}

DEVICE void schedule(const Arguments& a) {
  const int tiles = *a.tiles_used * tiles_across(a);
  const Tickets tickets = {ceil_div(tiles, CLUSTER), int(a.programs) / CLUSTER, a.tickets};
  u32 n = 0;
  for (int ticket = blockIdx.x / CLUSTER; ticket < tickets.tiles; ticket = ticket_after(n++, tickets)) {
    describe(a, ticket, tiles, shared().tiles.room_for(n), table_of(n));
    shared().tiles.post(n);
  }
  post_the_end(n);
}

// The matrix that fills half of a tile's columns, and its first column there.
struct Half {
  const TensorMap* matrix;
  int column;
};

constexpr int LEAD = 6;  // The next tile is wanted this many steps ahead, which covers the scheduler's loads.

// The steps of one product. Without `rows`, the gathering warps bring them.
// The map of `left` and `right` has boxes of that many rows. `steps_left` counts down through the tile.
DEVICE void copy_product(Ring& ring, const Tile& tile, int& steps_left, const TensorMap* rows, Half left, Half right,
                         int depth) {
  const int row_panels = rows ? ceil_div(tile.height, SIDE) : 0;
  UNROLLED(1)
  for (int first = 0; first < depth; first += SIDE) {
    if (steps_left-- == lesser(LEAD, tile.steps)) arrive_in(0, shared().wanted);
    const Slices slices = {0, lesser(SLICES, ceil_div(depth - first, SLICE))};
    const u32 bytes =
        row_panels * sizeof(Panel) + COLUMNS * 2 * (TRANSPOSED ? lesser(SIDE, ceil_div(depth, SLICE) * SLICE) : SIDE);
    fill(ring, bytes, slices, [&](Stage& stage, Barrier& filled) {
      EACH(i, COLUMNS / SIDE) {
        const Half half = i < 2 ? left : right;
        const int column = half.column + i % 2 * SIDE;
        const int top = TRANSPOSED ? first : column, left = TRANSPOSED ? column : first;
        if (!tile.twinned) start_panel_copy(stage.b[i], *half.matrix, tile.expert, top, left, filled);
        else if (i / 2 == rank()) start_panel_copy_to_all(stage.b[i], *half.matrix, tile.expert, top, left, filled);
      }
      EACH(i, ROWS / SIDE)
        if (i < row_panels) start_panel_copy(stage.a[i], *rows, 0, tile.row + i * SIDE, first, filled);
    });
  }
}

DEVICE void copy(const Arguments& a) {
  for_each_tile([&](Ring& ring, const Tile& tile, u32 n) {
    shared().tiles.release(n);
    int steps_left = tile.steps;
    const auto halves = [&](const TensorMap* rows, Half left, Half right, int depth) {
      copy_product(ring, tile, steps_left, rows, left, right, depth);
    };
    const auto whole = [&](const TensorMap* rows, const TensorMap& matrix, int depth) {
      halves(rows, {&matrix, tile.column}, {&matrix, tile.column + COLUMNS / 2}, depth);
    };
    const TensorMap* rows = GATHERED ? nullptr : &a.one.rows;
    if (GATED) {
      const int zeros = a.N;  // Columns from here on lie outside B, so an adapter adds nothing to the other half.
      halves(rows, {&a.one.W, tile.column}, {&a.two.W, tile.column}, a.D);
      halves(&a.one.low, {&a.one.B, tile.column}, {&a.one.B, zeros}, a.rank_one);
      halves(&a.two.low, {&a.two.B, zeros}, {&a.two.B, tile.column}, a.rank_two);
    } else {
      whole(rows, a.one.W, a.D);
      whole(&a.two.rows, a.two.W, a.projections == 2 ? a.D : 0);
      whole(&a.one.low, a.one.B, a.rank_one);
      whole(&a.two.low, a.two.B, a.rank_two);
    }
  });
}

// Each thread copies one piece of every eighth row. They arrive at the adapters' steps too, with nothing.
DEVICE void gather(const Arguments& a) {
  constexpr int TURNS = ROWS / GATHERED_AT_ONCE;
  const int depth = a.D;
  for_each_tile([&](Ring& ring, const Tile& tile, u32 n) {
    const int steps = uniform(tile.steps), rows_below = tile.height - gathering_row();
    UNROLLED(1)
    for (int first = 0; first < steps * SIDE; first += SIDE, ++ring.step) {
      const int column = first + gathering_column(), present = column < depth ? rows_below : 0;
      const Vec<int, TURNS> tokens = table_of(n).tokens[gathering_row()];
      const u16* from[TURNS];
      EACH(i, TURNS) from[i] = row_of(a.x + column, tokens[i], a.x_stride);
      ring.wait_until_emptied();
      if (first < depth) {
        EACH(i, TURNS) start_copy(gathering_target(ring.stage().a, i), from[i], GATHERED_AT_ONCE * i < present);
      }
      arrive_after_copies(ring.filled());
    }
    shared().tiles.release(n);
  });
}

DEVICE void multiply(const Arguments& a) {
  Epilogue::Memory* memory = &own_memory<Memory>().of_epilogue;
  const int width = a.N;
#if EPILOGUE == STORE
  const Store epilogue = {memory, a.out, width};
  const auto corner_of = [](const Tile& tile, u32 n) {
    return Store::corner_of(tile, [&](int row) { return GATHERED ? tile.start + row : table_of(n).pairs[row]; });
  };
#elif EPILOGUE == ACTIVATE
  const Activate epilogue = {memory, a.out, a.gates, a.ups, width};
  const auto corner_of = [](const Tile& tile, u32) { return Pieces::of(tile); };
#else
  const ActivateBack epilogue = {memory, a.gates, a.ups, a.out, a.d_ups, a.weighted, a.shares, width, int(a.P)};
  const auto corner_of = [](const Tile& tile, u32 n) {
    return ActivateBack::Corner{Pieces::of(tile), table_of(n).pairs, table_of(n).weights};
  };
#endif
  multiply_tiles<false, TRANSPOSED>(epilogue, corner_of);
}

KERNEL(THREADS, 1) project(const __grid_constant__ Arguments a) {
  take_roles([&] { multiply(a); }, [&] { schedule(a); }, [&] { copy(a); }, [&] { gather(a); });
}
