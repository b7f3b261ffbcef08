// A base weight's gradient: out[expert] [M, N] is the sum over its places of the outer product of two rows. One is
// x[token], and the other is dense by place. TOKENS_DOWN: x gives the rows of the result, and not its columns.
//
// An expert's last step has its places at the end of the panel, and zeros before them. A bulk copy gets those zeros by
// starting above a window of 64 places, so it never reads another expert's rows, which may hold NaN.
#include "multiply.cuh"

struct Arguments {
  TensorMap windows;  // [place, 64 places from there on, channels]
  i64 E, M, N;
  const u16* x;
  i64 x_stride;
  const int *tokens, *bounds;
  u32* tickets;
  u16* out;
  i64 programs;
};

constexpr int GATHERED_PANELS = (TOKENS_DOWN ? ROWS : COLUMNS) / SIDE;
constexpr int DENSE_PANELS = (ROWS + COLUMNS) / SIDE - GATHERED_PANELS;

DEVICE int tiles_of_an_expert(const Arguments& a) { return ceil_div(a.M, ROWS) * ceil_div(a.N, COLUMNS); }

// The rows of zeros in the step that starts at this place. An idle expert has one step, of nothing else.
DEVICE int zeros_at(const Tile& tile, int place) { return SIDE - lesser(SIDE, tile.end - place); }

// The tokens of several steps, with -1 for a row of zeros. The gathering warps would wait a whole step for a load of
// their own, since it returns behind their copies. So the scheduling warp reads the tokens, and passes them on.
constexpr int TURNS = SIDE / GATHERED_AT_ONCE, STEPS_AHEAD = 6;
struct Tokens {
  Vec<int, TURNS> of[STEPS_AHEAD][GATHERED_AT_ONCE];
};
struct Memory {
  Channel<Tokens, 1> tokens;  // The next ones wait in the scheduler's registers.
  Store::Memory of_epilogue;
};
DEVICE Channel<Tokens, 1>& tokens() { return own_memory<Memory>().tokens; }

DEVICE Tile tile_of(const Arguments& a, int ticket) {
  const int expert = ticket / tiles_of_an_expert(a), start = a.bounds[2 * expert], end = a.bounds[2 * expert + 1];
  const Position position = in_bands(ticket % tiles_of_an_expert(a), ceil_div(a.M, ROWS), ceil_div(a.N, COLUMNS));
  const int top = position.down * ROWS, steps = start == end ? 1 : ceil_div(end - start, SIDE);
  return {steps, expert, start, end, top, position.across * COLUMNS, lesser(ROWS, a.M - top)};
}

DEVICE void post_tokens(const Arguments& a, const Tile& tile, int first_place, u32 n) {
  int found[STEPS_AHEAD][2];
  EACH(step, STEPS_AHEAD)
    EACH(half, 2) {
      const int place = first_place + step * SIDE, index = 32 * half + lane() - zeros_at(tile, place);
      found[step][half] = index >= 0 ? a.tokens[place + index] : -1;
    }
  Tokens& to = tokens().room_for(n);
  EACH(step, STEPS_AHEAD)
    EACH(half, 2) to.of[step][lane() % GATHERED_AT_ONCE][(32 * half + lane()) / GATHERED_AT_ONCE] = found[step][half];
  tokens().post(n);
}

// These tiles can be as short as the scheduler's loads, so it runs as far ahead as there is room.
DEVICE void schedule(const Arguments& a) {
  const Tickets tickets = {int(a.E) * tiles_of_an_expert(a), int(a.programs), a.tickets};
  u32 n = 0, token_items = 0;
  for (int ticket = blockIdx.x; ticket < tickets.tiles; ++n) {
    const int next = tickets.draw();
    const Tile tile = tile_of(a, ticket);
    shared().tiles.room_for(n) = tile;
    shared().tiles.post(n);
    UNROLLED(1)
    for (int step = 0; step < tile.steps; step += STEPS_AHEAD)
      post_tokens(a, tile, tile.start + step * SIDE, token_items++);
    ticket = uniform(next);
  }
  post_the_end(n);
}

DEVICE void copy(const Arguments& a) {
  for_each_tile([&](Ring& ring, const Tile& tile, u32 n) {
    shared().tiles.release(n);
    UNROLLED(1)
    for (int step = 0; step < tile.steps; ++step) {
      const int place = tile.start + step * SIDE, zeros = zeros_at(tile, place);
      const int skipped = lesser(zeros / SLICE, SLICES - 1);
      fill(ring, DENSE_PANELS * sizeof(Panel), {skipped, SLICES - skipped}, [&](Stage& stage, Barrier& filled) {
        Panel* to = TOKENS_DOWN ? stage.b : stage.a;
        const int channel = TOKENS_DOWN ? tile.column : tile.row;
        EACH(i, DENSE_PANELS) start_panel_copy(to[i], a.windows, place, -zeros, channel + i * SIDE, filled);
      });
    }
  });
}

DEVICE void gather(const Arguments& a) {
  u32 token_items = 0;
  for_each_tile([&](Ring& ring, const Tile& tile, u32 n) {
    const int steps = uniform(tile.steps);
    const int channel = (TOKENS_DOWN ? tile.row : tile.column) + gathering_column();
    const int channels_left = int(TOKENS_DOWN ? a.M : a.N) - channel;
    shared().tiles.release(n);
    UNROLLED(1)
    for (int step = 0; step < steps; ++step, ++ring.step) {
      const Vec<int, TURNS> token = tokens().read(token_items).of[step % STEPS_AHEAD][gathering_row()];
      if (step % STEPS_AHEAD == STEPS_AHEAD - 1 || step == steps - 1) tokens().release(token_items++);
      const u16* from[TURNS];
      EACH(i, TURNS) from[i] = row_of(a.x + channel, token[i], a.x_stride);
      ring.wait_until_emptied();
      Panel* to = TOKENS_DOWN ? ring.stage().a : ring.stage().b;
      EACH(i, TURNS)
        EACH(panel, GATHERED_PANELS) {
          start_copy(gathering_target(to + panel, i), from[i] + panel * SIDE,
                     token[i] >= 0 && panel * SIDE < channels_left);
        }
      arrive_after_copies(ring.filled());
    }
  });
}

DEVICE void multiply(const Arguments& a) {
  const Store epilogue = {&own_memory<Memory>().of_epilogue, a.out, int(a.N)};
  multiply_tiles<true, true>(epilogue, [&](const Tile& tile, u32) {
    return Store::corner_of(tile, [&](int row) { return tile.expert * int(a.M) + tile.row + row; });
  });
}

KERNEL(THREADS, 1) outer(const __grid_constant__ Arguments a) {
  if (threadIdx.x == 0) tokens().set_up(GATHERING_WARPS);
  take_roles([&] { multiply(a); }, [&] { schedule(a); }, [&] { copy(a); }, [&] { gather(a); });
}
