// A producer warp: it loads a block, and does all that needs no state.
#pragma once
#include "forward_scores.cuh"
#include "solve.cuh"

// With n the factors that normalise k, the rows that the raw keys write are Y (v - n k S), and this stores
// Y = (I + n^2 beta kk)^-1 n beta. Each of n and beta is a diagonal matrix there.
DEVICE void solve_block(const Problem& p, Prepared& stage, Scores& scores, const float* raw_strength) {
  float row_factor[2];
  EACH(h, 2) {
    const auto norm = [&](float share) { return p.l2norm ? inverse_root(sum_over_columns(share) + 1e-6f) : 1; };
    const float q_norm = OUTPUTS ? norm(scores.q_squares[h]) : 1, k_norm = norm(scores.k_squares[h]);
    const float strength = k_norm * write_strength(p, raw_strength[h]);
    const int row = row_of(2 * h);
    if (OUTPUTS) stage.q_factor[row] = float(p.scale) * q_norm / LIFTED;
    stage.k_factor[row] = k_norm / LIFTED;
    stage.strength[row] = strength;
    row_factor[h] = k_norm * strength;
  }
  sync_warp();  // The raw gates make way.
  auto& A = stage.small.A;
  EACH(e, 8) {
    at<float>(A.rows[row_of(e)], column_of(e)) = scores.kk[e] * row_factor[half_holding(e)];
    scores.qk[e] = column_of(e) <= row_of(e) ? scores.qk[e] * LIFTED : 0;
  }
  if (OUTPUTS) Operand(scores.qk).store(stage.small.Aqk, 0, 0);
  sync_warp();
  invert_diagonal(A, 0, [&](float x) { return x * stage.strength[lane()]; });
  sync_warp();
  Block Y;
  EACH(e, 8) Y[e] = at<float>(A.rows[row_of(e)], column_of(e));
  Operand(Y).store(stage.small.solve, 0, 0);
}

struct Producer {
  const Problem& p;
  const Sequence& c;
  const float* dt_bias;
  const Gate gate = {p, c.head, 0};
  float raw_strength[2];

  // The copies are one group. `first` is the block's first token.
  DEVICE void start_copies(Prepared& stage, int first) const {
    start_loading<32, 16>(stage.g, 0, c.tokens(p.g, c.head, first));
    if (OUTPUTS) start_loading<32, 16>(stage.kq[0], 16, c.tokens(p.q, c.key_head, first));
    start_loading<32, 16>(stage.kq[0], 0, c.tokens(p.k, c.key_head, first));
    end_copy_group();
  }
  DEVICE void load_strengths(int first) {
    EACH(h, 2) {
      const int row = row_of(2 * h) < c.length - first ? row_of(2 * h) : 0;
      raw_strength[h] = p.beta[c.offset(p.beta_strides, c.head, first + row)];
    }
  }
  // Once each lane has finished its copies.
  DEVICE void prepare(Prepared& stage, int first) const {
    sync_warp();
    Scores scores = {stage};
    scores.add_all(gate, dt_bias, c.length - first);
    solve_block(p, stage, scores, raw_strength);
  }
};
