// Both scans of scan.py in one launch, for bf16. Memory is their limit, so loads run several chunks ahead of the walk.
// A warp holds 16 rows of the transposed state [V, K]. With its rows as S, and the chunk's decay as c, a step is
//
//   forwards    D^T  = U^T - S W^T               S  <- S c + D^T k_out
//   backwards   dD^T = do^T Aqk + dS k_out^T     dS <- dS c + do^T q_in - dD^T W
#include "scans_moving.cuh"

constexpr int KEY_BLOCKS = D / 16;
// Beside a state with 256 keys, the registers hold only half of it rounded.
constexpr int PARTS = D > 128 ? 2 : 1, AT_ONCE = KEY_BLOCKS / PARTS;

template <bool BACK>
struct Warp {
  const Walk<BACK>& walk;
  Shared<BACK>& s;
  const int team, top;  // `top` is its first channel among the team's
  Block state[KEY_BLOCKS];

  // state += SIGN rows y
  template <int SIGN>
  DEVICE void start_writing(const Words* rows, const Panel* y) {
    EACH(b, BLOCKS)
      EACH(i, KEY_PANELS) start_square_product<true, SIGN>(state[4 * i].x, rows[b], y[i].rows(b));
  }

  // sums += or -= S keys^T, for one part of the keys. That part of the state is then decayed.
  DEVICE void read_and_decay(int step, int part, const Words* rounded, Block (&sums)[BLOCKS]) {
    const int slot = step % s.SLOTS, first = part * AT_ONCE;
    EACH(j, AT_ONCE) {
      const u32 keys = s.for_reading[slot].keys[(first + j) / 4].columns(j % 4);
      start_square_product<false, BACK ? 1 : -1>(sums->x, rounded[j], keys);
    }
    end_products();
    EACH(j, AT_ONCE) {
      const PerColumn decay(s.decay[slot], first + j);
      EACH(e, 8) state[first + j][e] *= decay[e];
    }
    finish_products(), pin_all(sums);
  }

  DEVICE void hand_over(int step, int part, const Words* rounded) const {
    if (part == 0 && step) wait_for(s.stored, step - 1);
    Panel* to = s.results.state[team] + part * AT_ONCE / 4;
    EACH(j, AT_ONCE) store_matrices(to[j / 4].down(top, j % 4 * 16), rounded[j]);
  }

  DEVICE void take_step(int step) {
    auto& for_reading = s.for_reading[step % s.SLOTS];
    auto& for_writing = s.for_writing[step % s.SLOTS];
    Words rounded[AT_ONCE], values[BLOCKS], rows[BLOCKS];
    Block sums[BLOCKS];
    EACH(j, AT_ONCE) rounded[j] = state[j].packed();
    s.reading.wait_until_filled(step);
    EACH(b, BLOCKS) values[b] = load_transposed(for_reading.values[team].across(16 * b, top));
    if (!BACK)
      EACH(b, BLOCKS) sums[b] = block_of<BF16>(values[b]);

    pin_all(rounded), pin_all(values), pin_all(sums), begin_products();
    if constexpr (BACK)
      EACH(b, BLOCKS) start_square_product<true>(sums->x, values[b], for_reading.Aqk.rows(b));
    read_and_decay(step, 0, rounded, sums);
    if constexpr (PARTS > 1) {
      hand_over(step, 0, rounded);
      EACH(j, AT_ONCE) rounded[j] = state[AT_ONCE + j].packed();
      pin_all(rounded), begin_products();
      read_and_decay(step, 1, rounded, sums);
    }
    s.reading.release(step);
    EACH(b, BLOCKS) rows[b] = sums[b].packed();

    s.writing.wait_until_filled(step);
    pin_all(rows), pin_all(state), begin_products();
    if constexpr (BACK) start_writing<1>(values, for_writing.q_in);
    start_writing<BACK ? -1 : 1>(rows, for_writing.keys);
    end_products();
    hand_over(step, PARTS - 1, rounded);
    EACH(b, BLOCKS) store_transposed(s.results.rows[team].across(16 * b, top), rows[b]);
    finish_writing();
    arrive(s.written);
    finish_products(), pin_all(state), pin_all(values), pin_all(rows);
    s.writing.release(step);
  }

  DEVICE void run() {
    walk.load_first_state(state, team * SIDE + top, 0);
    UNROLLED(1)
    for (int step = 0; step < walk.steps; ++step) take_step(step);
    walk.store_last_state(state, team * SIDE + top, 0);
  }
};

template <bool BACK>
DEVICE void scan(const Arguments& args, u32 program) {
  const Walk<BACK> walk(args.sequences, program);
  Shared<BACK>& s = at<Shared<BACK>>(shared_memory());
  s.set_up();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < LOADING_WARP) {
    if (TEAMS > 1) take_registers<216>();
    Warp<BACK>{walk, s, warp / 4, warp % 4 * 16}.run();
  } else {
    if (TEAMS > 1) give_registers<72>();
    if (warp == LOADING_WARP) load_chunks(args, walk, s);
    if (warp == STORING_WARP) store_results(args, walk, s);
  }
}

// The backward walks take longer, so they come first.
KERNEL(THREADS, 1) scans(const __grid_constant__ Arguments args) {
  const u32 each_way = args.sequences.programs_each_way();
  if (blockIdx.x < each_way) scan<true>(args, blockIdx.x);
  else scan<false>(args, blockIdx.x - each_way);
}
