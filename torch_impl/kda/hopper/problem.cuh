// A KDA call as launch.py passes it, the chunk that a program takes, and the activations of the raw inputs.
// The build defines KEYS, VALUES, GATE and each DTYPE.
#pragma once
#include "views.cuh"

constexpr float LOG2_E = 1.4426950408889634f;
enum { GIVEN, SOFTPLUS, BOUNDED };
constexpr bool HALF = QKV_DTYPE == FP16;
constexpr bool WIDE_GATE = G_DTYPE == FP32;
constexpr int GATE_BYTES = (WIDE_GATE ? 4 : 2) * D;  // of one token and head

struct Problem {
  View q, k, v, g;
  Numbers<BETA_DTYPE> beta;
  Strides beta_strides;
  Numbers<A_LOG_DTYPE> A_log;
  Numbers<DT_BIAS_DTYPE> dt_bias;
  double scale, lower_bound;
  i64 l2norm, beta_max;
  i64 N, T, HV, group;
};

struct Chunk {
  i64 block, sequence, batch, first;  // `block` numbers the scratch, and `first` is a token
  int head, key_head, count;          // An unused slot has no tokens.
  bool opens, closes;                 // its sequence

  // For the table, see sequences.py.
  DEVICE Chunk(const Problem& p, const i64* table, u32 program) : block(program) {
    const u32 chunk = program / u32(p.HV);
    head = program % u32(p.HV);
    key_head = u32(head) / u32(p.group);
    i64 start = 0, end = p.T, n;
    if (table) {
      sequence = table[2 * (p.N + 1) + chunk];
      if (sequence == p.N) sequence -= 1;
      batch = 0, start = table[sequence], end = table[sequence + 1];
      n = chunk - table[p.N + 1 + sequence];
    } else {
      const u32 per_sequence = u32((p.T + C - 1) / C);
      batch = sequence = chunk / per_sequence, n = chunk % per_sequence;
    }
    first = start + n * C;
    opens = n == 0, closes = end - first <= C;
    count = closes ? int(end - first) : C;
  }
  // For loads past the end: behind a branch, each would wait for the one before.
  DEVICE int nearest(int token) const { return token < count ? token : count - 1; }
  DEVICE i64 offset(Strides s, int of_head) const { return batch * s.batch + first * s.token + of_head * s.head; }
  DEVICE Rows tokens(View x, int of_head) const { return x.rows(offset(x.strides, of_head), count); }
  DEVICE Rows scratch(char* x, int bytes, int rows = C) const { return {x + block * rows * bytes, bytes, rows, bytes}; }
};

DEVICE float sigmoid(float x) { return reciprocal(1 + two_to(-LOG2_E * x)); }
DEVICE float write_strength(const Problem& p, float raw) { return p.beta_max ? int(p.beta_max) * sigmoid(raw) : raw; }
DEVICE i64 index_of_beta(const Problem& p, const Chunk& c, int token) {
  return c.offset(p.beta_strides, c.head) + c.nearest(token) * p.beta_strides.token;
}

constexpr float FLOOR = -170;  // of a log decay: fp32 has long underflowed, and sums still keep their fractions
DEVICE float finite_part(float x) { return -max_or_nan(-max_or_nan(x, -1e38f), -1e38f); }

// A channel of padding must not decay, or its blocks might count as steep.
DEVICE float bias_of(const Problem& p, int head, int channel) {
  return is_key(channel) ? p.dt_bias[head * KEYS + channel] : -1e30f;
}

// The gate of one channel, as in gate.py.
struct Gate {
  float A_log, bias, lower_bound;

  Gate() = default;
  DEVICE Gate(float A_log, float bias, float lower_bound) : A_log(A_log), bias(bias), lower_bound(lower_bound) {}
  DEVICE Gate(const Problem& p, int head, int channel)
      : A_log(p.A_log[head]), bias(bias_of(p, head, channel)), lower_bound(p.lower_bound) {}

  DEVICE float rate() const { return finite_part(two_to(LOG2_E * A_log)); }
  DEVICE static float softplus(float x) {
    const float y = two_to(-LOG2_E * fabsf(x));
    const float tail = -0.137537871f + y * (0.0792043506f + y * (-0.0300656755f + y * 0.00536479444f));
    const float fit = 1 + y * (-0.49999648f + y * (0.333213224f + y * (-0.24857162f + y * (0.19153648f + y * tail))));
    return fmaxf(x, 0) + y * fit;
  }
  // Times `unit`, which costs nothing here.
  DEVICE float log_decay(float raw, float unit = 1) const {
    if (GATE == GIVEN) return raw * unit;
    if (GATE == SOFTPLUS) return finite_part(-rate() * unit) * softplus(raw + bias);
    return finite_part(lower_bound * unit) * reciprocal(1 + two_to((raw + bias) * (-LOG2_E * rate())));
  }
  // The raw gate's gradient. Its share of A_log's gradient is added to `dA_log`.
  DEVICE float backward(float dg, float raw, float& dA_log) const {
    if (GATE == GIVEN) return dg;
    const float x = finite_part(raw + bias);
    const float y = two_to(-LOG2_E * fabsf(GATE == SOFTPLUS ? x : rate() * x)), r = reciprocal(1 + y);
    if (GATE == SOFTPLUS) {
      const float g = -rate() * softplus(x);
      dA_log += g < FLOOR ? 0 : dg * g;
      return g < FLOOR ? 0 : dg * (-rate() * (x < 0 ? y * r : r));
    }
    const float d_raw = dg * lower_bound * (rate() * (y * r * r));
    dA_log += d_raw * x;
    return d_raw;
  }
};

// To base 2.
DEVICE float exponent_of(float log_decay) { return max_or_nan(log_decay, FLOOR) * LOG2_E; }
