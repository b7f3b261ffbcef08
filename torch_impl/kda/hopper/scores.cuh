// A warp's rows of the two score matrices.
#pragma once
#include "units.cuh"

// Replace the warp's rows of q or k by their scores in fp32. What lies above the diagonal is meaningless.
DEVICE void Warp::score(Tile<C>& tile, Tile<C>& rest) const {
  Words rows[PARTS][D / 16];
  EACH(part, PARTS)
    EACH(j, D / 16) rows[part][j] = load_matrices((part ? rest : tile).down(top, 16 * j));
  sync_warp();
  UNROLLED(1)
  for (int b = block;; --b) {
    Block sums[2];
    EACH(j, D / 16) {
      const Words columns = load_matrices(s.decayed.columns.across(16 * b, 16 * j));
      EACH(part, PARTS) sums[(j + part) % 2].add_product(rows[part][j], columns);
      if (HALF) sums[j % 2].add_product(rows[0][j], load_matrices(rests().columns.across(16 * b, 16 * j)));
    }
    EACH(w, 4) {
      const int e = 2 * w;
      const Vec<float, 2> x = {sums[0][e] + sums[1][e], sums[0][e + 1] + sums[1][e + 1]};
      at<Vec<float, 2>>(tile.rows[top + row_of(e)], 8 * b + column_of(e) / 2) = x;
    }
    if (b == 0) break;
    EACH(j, D / 32) {
      const Words step = load_matrices(&s.steps[b][8 * j + lane() / 8 * 2]);
      EACH(part, PARTS)
        EACH(w, 8) {
          u32& x = rows[part][2 * j + w / 4][w % 4];
          x = multiply_pairs(x, step[w / 2]);
        }
    }
  }
}

// The scores inside a steep block, without tensor cores: each earlier key decays token by token.
DEVICE void Warp::score_exactly() const {
  const Rows q = tokens(p.q, c.key_head), k = tokens(p.k, c.key_head), g = tokens(p.g, c.head);
  const bool takes_k = lane() >= 16;
  Gate gates[4];
  EACH(d, 4) gates[d] = Gate(p, c.head, 4 * lane() + d);
  Floats keys[16] = {};  // by their distance from token i
  Pairs next_q = channels<Pairs>(q, 0), next_k = channels<Pairs>(k, 0);
  RawGates next_g = channels<RawGates>(g, 0);
  UNROLLED(1)
  for (int i = 0; i < 16; ++i) {
    const Factors f = s.factors[top + i];
    const Floats b_k = widened<QKV_DTYPE>(next_k), b_g = widened<G_DTYPE>(next_g);
    const Floats mine = widened<QKV_DTYPE>(takes_k ? next_k : next_q);
    const Floats theirs = widened<QKV_DTYPE>(takes_k ? next_q : next_k);
    next_q = channels<Pairs>(q, i + 1), next_k = channels<Pairs>(k, i + 1), next_g = channels<RawGates>(g, i + 1);
    EACH(d, 4) {
      const float decay = two_to(LOG2_E * gates[d].log_decay(b_g[d]));
      EACH(j, 15) keys[15 - j][d] = keys[14 - j][d] * decay;
      keys[0][d] = b_k[d] * f.k;
    }
    float sums[16];
    EACH(j, 16) {
      float other = 0;
      EACH(d, 4) other += theirs[d] * keys[j][d];
      sums[j] = exchange(other, 16);
      EACH(d, 4) sums[j] += mine[d] * keys[j][d];
    }
    const float sum = sum_across_lanes<16>(sums) * (takes_k ? f.k : f.q);
    const int j = i - lane() % 16;
    if (j >= 0) at<float>((takes_k ? s.k : s.q).rows[top + i], top + j) = sum;
  }
}

DEVICE void Warp::store_scores(int step, Floats Aqk) const {
  at<Pairs>(scratch(args.Aqk, 2 * C)[2 * step + lane() / 16], lane() % 16) = packed<QKV_DTYPE>(Aqk);
}

// Aqk goes out, or in fp16 is `held`. Akk stays, with its rows scaled by beta.
DEVICE void Warp::finish_scores(Floats (&held)[8]) const {
  const int piece = lane() % 16;
  EACH(step, 8) {
    const int i = 2 * step + lane() / 16, row = top + i;
    Floats Aqk = at<Floats>(s.q.rows[row], piece), Akk = at<Floats>(s.k.rows[row], piece);
    EACH(j, 4) Aqk[j] = 4 * piece + j <= row ? Aqk[j] : 0, Akk[j] = 4 * piece + j < row ? Akk[j] : 0;
    if (HALF) held[step] = Aqk;
    else store_scores(step, Aqk);
    const bool is_read = args.keep == FOR_TRACE || (args.keep == FOR_BACKWARD && piece / 4 <= block);
    if (is_read) at<Floats>(scratch(args.Akk, 4 * C)[i], piece) = Akk;
    EACH(j, 4) Akk[j] = to_tf32(Akk[j] * s.factors[row].beta);
    at<Floats>(s.k.rows[row], piece) = Akk;
  }
  if (HALF) report(AQK, largest_of(held));
}
