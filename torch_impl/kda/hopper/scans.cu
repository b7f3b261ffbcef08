// Both scans of scan.py in one launch, for bf16. Memory is their limit, so loads run several chunks ahead of the walk.
// A warp holds 16 rows of the transposed state [V, K]. With its rows as S, and the chunk's decay as c, a step is
//
//   forwards    D^T  = U^T - S W^T               S  <- S c + D^T k_out
//   backwards   dD^T = do^T Aqk + dS k_out^T     dS <- dS c + do^T q_in - dD^T W
#include "scans_moving.cuh"

constexpr int KEY_BLOCKS = D / 16;

// A lane's address for the block at a row and a column of a panel, as in a `Tile`.
DEVICE void* down(Panel& x, int row, int column) { return &x.piece(row + lane() % 16, column / 8 + lane() / 16); }
DEVICE void* across(Panel& x, int row, int column) {
  return &x.piece(row + lane() % 8 + lane() / 16 * 8, column / 8 + lane() / 8 % 2);
}

template <int COUNT>
DEVICE void pin_all(Block (&x)[COUNT]) {
  EACH(i, COUNT) pin(x[i].x);
}
template <int COUNT>
DEVICE void pin_all(Words (&x)[COUNT]) {
  EACH(i, COUNT) pin(x[i]);
}

template <bool BACK>
struct Warp {
  const Walk<BACK>& walk;
  Shared<BACK>& s;
  const int team, top;  // `top` is its first channel among the team's
  Block state[KEY_BLOCKS];

  // Call `visit` with each of this lane's entries of the state, and with that entry of x.
  template <class Visit>
  DEVICE void each_entry(State<FP32> x, Visit visit) {
    if (!x.numbers.data) return;
    EACH(j, KEY_BLOCKS)
      EACH(e, 8) {
        const int key = 16 * j + column_of(e), value = walk.first_value + team * SIDE + top + row_of(e);
        if (!is_key(key) || !is_value(value)) continue;
        visit(state[j][e], at<float>(x.numbers.data + 4 * x.index(walk.sequence, walk.head, key, value)));
      }
  }

  // rows += SIGN rounded y^T, for y [C, K]
  template <int SIGN>
  DEVICE void start_reading(Block* rows, const Words* rounded, const Panel* y) const {
    EACH(j, KEY_BLOCKS) start_square_product<false, SIGN>(rows->x, rounded[j], y[j / 4].columns(j % 4));
  }
  // state += SIGN rows y
  template <int SIGN>
  DEVICE void start_writing(const Words* rows, const Panel* y) {
    EACH(b, BLOCKS)
      EACH(i, KEY_PANELS) start_square_product<true, SIGN>(state[4 * i].x, rows[b], y[i].rows(b));
  }

  DEVICE void hand_over(int step, const Words* rounded, const Words* rows) const {
    if (step) wait_for(s.stored, step - 1);
    EACH(j, KEY_BLOCKS) store_matrices(down(s.results.state[team][j / 4], top, j % 4 * 16), rounded[j]);
    EACH(b, BLOCKS) store_transposed(across(s.results.rows[team], 16 * b, top), rows[b]);
    finish_writing();
    arrive(s.written);
  }

  DEVICE void take_step(int step) {
    const int slot = step % Shared<BACK>::STAGES;
    auto& stage = s.stages[slot];
    Words rounded[KEY_BLOCKS], values[BLOCKS], rows[BLOCKS];
    Block sums[BLOCKS];
    EACH(j, KEY_BLOCKS) rounded[j] = state[j].packed();
    wait_for(s.filled[slot], step / Shared<BACK>::STAGES);
    EACH(b, BLOCKS) values[b] = load_transposed(across(stage.values[team], 16 * b, top));
    if (!BACK)
      EACH(b, BLOCKS) sums[b] = block_of<BF16>(values[b]);

    pin_all(rounded), pin_all(values), pin_all(sums), begin_products();
    if constexpr (BACK) {
      EACH(b, BLOCKS) start_square_product<true>(sums->x, values[b], stage.Aqk.rows(b));
      start_reading<1>(sums, rounded, stage.k_out);
    } else {
      start_reading<-1>(sums, rounded, stage.W);
    }
    end_products();
    EACH(j, KEY_BLOCKS) {
      const PerColumn decay(s.decay[slot], j);
      EACH(e, 8) state[j][e] *= decay[e];
    }
    finish_products(), pin_all(sums);
    EACH(b, BLOCKS) rows[b] = sums[b].packed();

    pin_all(rows), pin_all(state), begin_products();
    if constexpr (BACK) start_writing<1>(values, stage.q_in), start_writing<-1>(rows, stage.W);
    else start_writing<1>(rows, stage.k_out);
    end_products();
    hand_over(step, rounded, rows);
    finish_products(), pin_all(state), pin_all(values), pin_all(rows);
    arrive(s.emptied[slot]);
  }

  DEVICE void run() {
    each_entry(BACK ? walk.args.d_final : walk.args.initial, [](float& mine, float& given) { mine = given; });
    UNROLLED(1)
    for (int step = 0; step < walk.steps; ++step) take_step(step);
    if (BACK) each_entry(walk.args.d_initial, [](float& mine, float& result) { result = mine; });
  }
};

template <bool BACK>
DEVICE void scan(const Arguments& args, u32 program) {
  const Walk<BACK> walk(args, program);
  Shared<BACK>& s = at<Shared<BACK>>(shared_memory());
  s.set_up();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < LOADING_WARP) {
    if (TEAMS > 1) take_registers<216>();
    Warp<BACK>{walk, s, warp / 4, warp % 4 * 16}.run();
  } else {
    if (TEAMS > 1) give_registers<72>();
    if (warp == LOADING_WARP) load_chunks(walk, s);
    if (warp == STORING_WARP) store_results(walk, s);
  }
}

// The backward walks take longer, so they come first.
KERNEL(THREADS, 1) scans(const __grid_constant__ Arguments args) {
  const u32 each_way = args.N * args.HV * SLICES;
  if (blockIdx.x < each_way) scan<true>(args, blockIdx.x);
  else scan<false>(args, blockIdx.x - each_way);
}
