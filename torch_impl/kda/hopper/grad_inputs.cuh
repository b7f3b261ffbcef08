// Backward through the gates' running sum and all the activations.
#pragma once
#include "grad_keys.cuh"

DEVICE void Warp::through_gates() {
  // Four lanes hold eight tokens of a channel. All their exchanges come first, so that none waits for another.
  const float odd_follows = lane() % 2 == 0, pair_follows = lane() % 4 < 2;
  float other_two[BLOCKS][4], four[BLOCKS][4], other_four[BLOCKS][4];
  EACH(b, BLOCKS)
    EACH(w, 4) other_two[b][w] = exchange(dG[b][2 * w] + dG[b][2 * w + 1], 1);
  EACH(b, BLOCKS)
    EACH(w, 4)
      four[b][w] = dG[b][2 * w] + dG[b][2 * w + 1] + other_two[b][w], other_four[b][w] = exchange(four[b][w], 2);

  float later[2], dA_log[2] = {}, ddt_bias[2] = {};
  EACH(h, 2) later[h] = decay_in(s)[channel(h)] * kept(THROUGH_STATE, h) + kept(THROUGH_K_OUT, h);
  const Gate gates[2] = {gate(0), gate(1)};
  const int count = c.count;
  EACH(done, BLOCKS) {
    const int b = BLOCKS - 1 - done;
    const Block g = raw_gates(b);
    Block dg;
    EACH(back, 4) {
      const int w = 3 - back, e = 2 * w, h = half_holding(e);
      dg[e + 1] = later[h] + pair_follows * other_four[b][w] + odd_follows * other_two[b][w] + dG[b][e + 1];
      dg[e] = dg[e + 1] + dG[b][e];
      later[h] += four[b][w] + other_four[b][w];
    }
    EACH(e, 8) {
      const int h = half_holding(e);
      dg[e] = gates[h].backward(exists(b, e, count) ? dg[e] : 0, g[e], dA_log[h]);
      ddt_bias[h] += dg[e];
      if (WIDE_GATE) wide_gate(b, e) = dg[e];
    }
    if (!WIDE_GATE) store_transposed(s.g.across(16 * b, left), dg.packed<G_DTYPE>());
  }
  EACH(h, 2) {
    const float sums[2] = {sum_over_columns(dA_log[h]), sum_over_columns(ddt_bias[h])};
    if (GATE != GIVEN && lane() % 4 == 0 && is_key(channel(h)))
      EACH(i, 2) args.gate_sums[(c.block * 2 + i) * KEYS + channel(h)] = sums[i];
  }
}

DEVICE void Warp::share_for_norm(int which, Tile<C>& tile, const Block* gradient) const {
  float dots[4 * BLOCKS] = {};
  EACH(b, BLOCKS) {
    const Block input = raw(tile, b);
    EACH(e, 8) dots[4 * b + token_of(e)] += gradient[b][e] * input[e];
    if (b % 2) share(which, b - 1, dots + 4 * (b - 1));
  }
}

// A thread adds up the warps' shares of one sum for one token.
DEVICE void gather(const Arguments& args, const Chunk& c, Shared& s, u32 index) {
  const Problem& p = args.p;
  const int which = index / C, token = index % C;
  if (which > K) return;
  float sum = 0;
  EACH(w, WARPS) sum += s.partial[which][w][token];
  const float factor = s.factors[which][token];
  if (which == BETA) {
    const float slope = p.beta_max ? factor * sigmoid(-s.raw_strength[token]) : 1;
    const float dbeta = sum + s.along[BETA][token];
    if (token < c.count) args.dbeta.set((c.batch * p.T + c.first + token) * p.HV + c.head, dbeta * slope);
  } else {
    const float inverse_norm = which == Q && p.scale != 0 ? factor / float(p.scale) : factor;
    s.along[which][token] = p.l2norm ? sum * inverse_norm * inverse_norm * factor : 0;
  }
}

// The gradient takes the place of the raw input in its tile.
DEVICE void Warp::through_norm(int which, Tile<C>& tile, const Block* gradient) const {
  Block x[BLOCKS];
  EACH(b, BLOCKS) {
    const Block input = raw(tile, b);
    const PerColumn factor(s.factors[which], b), along(s.along[which], b);
    EACH(e, 8) x[b][e] = gradient[b][e] * factor[e] - input[e] * along[e];
  }
  EACH(b, BLOCKS) store_transposed(tile.across(16 * b, left), x[b].packed<QKV_DTYPE>());
}
