// The two walks of scans.cu for fp32, with K = 128 and chunks of 32 tokens.
//
// A team of four warps holds 16 rows of the transposed state, and each warp a quarter of their keys. So a warp finds
// one share of S W^T, and the team exchanges those. A program has two teams, and one more warp that loads for both.
#include "fp32_blocks.cuh"
#include "walk.cuh"
#include "wgmma.cuh"

static_assert(KEYS == 128 && SLICE == 32 && TOKENS == 32);
constexpr int TEAMS = 2, QUARTERS = 4, LOADING_WARP = TEAMS * QUARTERS, THREADS = 32 * (LOADING_WARP + 1), SLOTS = 3;

struct Arguments {
  TensorMap q_in, k_out, W, Aqk, U;
  float *decay, *states, *d_states, *D, *dD;  // D takes the place of U.
  Sequences sequences;
};

struct Stage {
  Square reading[QUARTERS], writing[QUARTERS];  // W and k_out, or the other way round in the backward walk
  Square values;                                // U, or the gradient of o
  Square q_in[QUARTERS], Aqk;                   // for the backward walk
  alignas(16) float decay[KEYS];
};
struct Exchange {
  Parcel shares[2][QUARTERS][2];  // for even and odd steps, by warp and by block of tokens
  Barrier posted;
};
struct Shared {
  Stage stages[SLOTS];
  Exchange of_team[TEAMS];
  Ring<SLOTS> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

template <bool BACK>
DEVICE void load_step(const Arguments& args, const Walk<BACK>& walk, Shared& s, int step) {
  Stage& to = s.stages[step % SLOTS];
  Barrier& filled = s.ring.start_filling(step, ((2 + BACK) * QUARTERS + 1) * sizeof(Square));
  const auto copy = [&](Square& square, const TensorMap& from, int column) {
    if (lane() == 0) start_panel_copy(square, from, walk.block(step), 0, 2 * column, filled);
  };
  EACH(i, QUARTERS) {
    copy(to.reading[i], BACK ? args.k_out : args.W, 32 * i);
    copy(to.writing[i], BACK ? args.W : args.k_out, 32 * i);
    if (BACK) copy(to.q_in[i], args.q_in, 32 * i);
  }
  if (BACK) {
    copy(to.Aqk, args.Aqk, 0);
    start_loading<32, TOKENS>(to.values, 0, walk.d_o(step).right_of(2 * walk.first_value));
  } else {
    copy(to.values, args.U, walk.first_value);
  }
  start_copy(to.decay + 4 * lane(), args.decay + i64(walk.block(step)) * KEYS + 4 * lane(), true);
  arrive_after_copies(filled);
}

template <bool BACK>
struct Warp {
  const Arguments& args;
  const Walk<BACK>& walk;
  Shared& s;
  const int team, quarter;
  Block state[2];

  DEVICE int top() const { return walk.first_value + 16 * team; }  // its first channel of V

  DEVICE void store_state(int step) const {
    float* to = (BACK ? args.d_states : args.states) + (i64(walk.block(step)) * VALUES + top()) * KEYS + 32 * quarter;
    to += row_of(0) * KEYS + column_of(0);
    EACH(j, 2)
      EACH(w, 4) {
        const Vec<float, 2> two = {state[j][2 * w], state[j][2 * w + 1]};
        at<Vec<float, 2>>(to + rows_on(2 * w) * KEYS + 16 * j + columns_on(2 * w)) = two;
      }
  }
  DEVICE void store_rows(int step, int t, const Block& x) const {
    float* to = (BACK ? args.dD : args.D) + (i64(walk.block(step)) * TOKENS + 16 * t) * VALUES + top();
    to += column_of(0) * VALUES + row_of(0);
    EACH(e, 8) to[columns_on(e) * VALUES + rows_on(e)] = x[e];
  }

  // The shares add up to S W^T, or to all of dD^T: each warp then also takes one of the four blocks of Aqk.
  DEVICE void post_shares(Stage& stage, Parcel* to) const {
    Sum shares[2];
    EACH(j, 2) {
      const Split held = state[j];
      EACH(t, 2) shares[t].add_product(held, stage.reading[quarter].block(t, j));
    }
    EACH(t, 2) {
      if (BACK && t == quarter % 2)
        shares[t].add_product(stage.values.transpose(quarter / 2, team), stage.Aqk.transpose(quarter / 2, t));
      to[t].put(shares[t].total());
    }
    arrive(s.of_team[team].posted);
  }

  // change += rows keys, for one block of tokens
  DEVICE static void add_writes(Sum (&change)[2], const Split& rows, Square& keys, int t) {
    EACH(j, 2) change[j].add_product(rows, keys.transpose(t, j));
  }

  DEVICE void take_step(int step) {
    Stage& stage = s.stages[step % SLOTS];
    auto& shares = s.of_team[team].shares[step % 2];
    store_state(step);
    s.ring.wait_until_filled(step);
    post_shares(stage, shares[quarter]);
    Sum change[2];
    if (BACK)
      EACH(t, 2) add_writes(change, stage.values.transpose(t, team), stage.q_in[quarter], t);

    wait_for(s.of_team[team].posted, step);
    EACH(t, 2) {
      Block rows = BACK ? Block() : stage.values.transpose(t, team);  // It becomes D^T, or -dD^T.
      EACH(other, QUARTERS) {
        const Block share = shares[other][t].get();
        EACH(e, 8) rows[e] -= share[e];
      }
      add_writes(change, rows, stage.writing[quarter], t);
      if (quarter == 2 * team + t) store_rows(step, t, rows * (BACK ? -1 : 1));
    }
    EACH(j, 2) {
      const PerColumn decay(stage.decay, 2 * quarter + j);
      const Block added = change[j].total();
      EACH(e, 8) state[j][e] = state[j][e] * decay[e] + added[e];
    }
    s.ring.release(step);
  }

  DEVICE void run() {
    walk.load_first_state(state, 16 * team, 32 * quarter);
    UNROLLED(1)
    for (int step = 0; step < walk.steps; ++step) take_step(step);
    walk.store_last_state(state, 16 * team, 32 * quarter);
  }
};

template <bool BACK>
DEVICE void scan(const Arguments& args, Shared& s, u32 program) {
  const Walk<BACK> walk(args.sequences, program);
  const int warp = uniform(threadIdx.x / 32);
  if (warp < LOADING_WARP) return Warp<BACK>{args, walk, s, warp / QUARTERS, warp % QUARTERS}.run();
  UNROLLED(1)
  for (int step = 0; step < walk.steps; ++step) load_step(args, walk, s, step);
  end_copy_group();
  finish_copies<0>();
}

// The backward walks take longer, so they come first.
KERNEL(THREADS, 1) fp32_scans(const __grid_constant__ Arguments args) {
  Shared& s = at<Shared>(shared_memory());
  if (threadIdx.x == 0) {
    s.ring.set_up(1 + 32, TEAMS * QUARTERS);
    EACH(team, TEAMS) s.of_team[team].posted.expect(QUARTERS);
  }
  finish_writing();
  sync_block();
  const u32 each_way = args.sequences.programs_each_way();
  if (blockIdx.x < each_way) scan<true>(args, s, blockIdx.x);
  else scan<false>(args, s, blockIdx.x - each_way);
}
