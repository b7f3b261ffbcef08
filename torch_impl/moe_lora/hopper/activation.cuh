// The epilogues that apply silu(gate) * up, and its backward. Every array that they touch is a dense [places, width].
// In each part a thread takes one piece, of one of its two rows.
#pragma once

#include "held.cuh"

DEVICE float sigmoid(float x) { return reciprocal(1 + two_to(-1.4426950408889634f * x)); }
DEVICE float value_in(Words x, int i) { return as_float(i % 2 ? x[i / 2] & 0xffff0000 : x[i / 2] << 16); }
DEVICE int own_row(int half) { return first_row_of_warp() + lane() / 4 + 8 * half; }

// Where a thread's pieces of a tile lie. The members are the same for a whole warp, so they cost no thread a register.
struct Pieces {
  int start, height, column;  // of the tile

  static DEVICE Pieces of(const Tile& tile) {
    return {uniform(tile.start), uniform(tile.height), uniform(tile.column)};
  }
  DEVICE int column_of(int group) const { return column + group * GROUP + lane() % 4 * PIECE; }
  DEVICE bool has(int half, int group, int width) const { return own_row(half) < height && column_of(group) < width; }
  DEVICE i64 offset(int half, int group, int width) const {
    return i64(start + own_row(half)) * width + column_of(group);
  }
};

// The left half of a tile is gate, and the right half is up.
struct Activate {
  static constexpr int BATCH_GROUPS = GROUPS, PARTS = GROUPS / 2;
  static constexpr bool STORES_IN_BULK = false;
  using Memory = Store::Memory;
  using Corner = Pieces;
  Memory* memory;
  u16 *hidden, *gates, *ups;  // The last two are null if there will be no backward.
  int width;

  DEVICE void start(const Corner&) {}
  DEVICE void write(const Corner& corner, const Batch<BATCH_GROUPS>& batch, int half, int group) {
    if (!corner.has(half, group, width)) return;
    const Words gate = batch.own_piece(group), up = batch.own_piece(group + GROUPS / 2);
    const i64 offset = corner.offset(half, group, width);
    const auto activated = [&](int i) { return value_in(gate, i) * sigmoid(value_in(gate, i)) * value_in(up, i); };
    Words result;
    EACH(i, 4) result[i] = pair(activated(2 * i), activated(2 * i + 1));
    at<Words>(hidden + offset) = result;
    if (gates) {
      at<Words>(gates + offset) = gate;
      at<Words>(ups + offset) = up;
    }
  }
};

// A tile is dy times the down projection, not yet weighted. This writes what `activation_back_kernel` does, but for the
// adapters' gradients.
struct ActivateBack {
  static constexpr int BATCH_GROUPS = GROUPS / 2, PARTS = BATCH_GROUPS;
  static constexpr bool STORES_IN_BULK = false;
  struct Memory {
    Batch<BATCH_GROUPS> batches[MULTIPLYING_WARPS];
    // Each thread's next piece. ptxas would wait for a plain load before it starts the next step's products.
    Words gates[32 * MULTIPLYING_WARPS], ups[32 * MULTIPLYING_WARPS];
  };
  struct Corner : Pieces {
    const int* pairs;  // These two are by row, in shared memory.
    const float* weights;
  };
  Memory* memory;
  const u16 *gates, *ups;
  u16 *d_gates, *d_ups, *weighted;  // The last may be null.
  float* shares;                    // [column tiles, pairs]
  int width, pairs;
  float share;

  DEVICE void load(const Corner& corner, int half, int group) {
    if (half < 2 && corner.has(half, group, width)) {
      start_copy(memory->gates + threadIdx.x, gates + corner.offset(half, group, width), true);
      start_copy(memory->ups + threadIdx.x, ups + corner.offset(half, group, width), true);
    }
    end_copy_group();
  }

  DEVICE void start(const Corner& corner) {
    share = 0;
    load(corner, 0, 0);
    EACH(half, 2) {  // Each of a row's four lanes asks L2 for one of its lines.
      const int group = lane() % 4 * 2;
      if (!corner.has(half, group, width)) continue;
      prefetch(gates + corner.offset(half, group, width));
      prefetch(ups + corner.offset(half, group, width));
    }
  }

  DEVICE void write(const Corner& corner, const Batch<BATCH_GROUPS>& batch, int which, int part) {
    const int half = which / 2, group = which % 2 * PARTS + part;
    finish_copies<0>();
    if (corner.has(half, group, width)) {
      write_piece(batch.own_piece(part), corner.weights[own_row(half)], corner.offset(half, group, width));
    }
    load(corner, half + (group + 1) / GROUPS, (group + 1) % GROUPS);
    if (group == GROUPS - 1) finish_row(corner, half);
  }

  DEVICE void write_piece(Words d_hiddens, float weight, i64 offset) {
    const Words gate_piece = memory->gates[threadIdx.x], up_piece = memory->ups[threadIdx.x];
    Words d_gate, d_up, hidden;
    EACH(word, 4) {
      float d_gate_of[2], d_up_of[2], hidden_of[2];
      EACH(i, 2) {
        const float gate = value_in(gate_piece, 2 * word + i), up = value_in(up_piece, 2 * word + i);
        const float d_hidden = value_in(d_hiddens, 2 * word + i), open = sigmoid(gate), silu = gate * open;
        share += d_hidden * (silu * up);
        d_gate_of[i] = d_hidden * weight * up * (open + silu * (1 - open));
        d_up_of[i] = d_hidden * weight * silu;
        hidden_of[i] = silu * up * weight;
      }
      d_gate[word] = pair(d_gate_of[0], d_gate_of[1]);
      d_up[word] = pair(d_up_of[0], d_up_of[1]);
      hidden[word] = pair(hidden_of[0], hidden_of[1]);
    }
    at<Words>(d_gates + offset) = d_gate;
    at<Words>(d_ups + offset) = d_up;
    if (weighted) at<Words>(weighted + offset) = hidden;
  }

  DEVICE void finish_row(const Corner& corner, int half) {
    share += exchange(share, 1);
    share += exchange(share, 2);
    if (own_row(half) < corner.height && lane() % 4 == 0) {
      shares[i64(corner.column / COLUMNS) * pairs + corner.pairs[own_row(half)]] = share;
    }
    share = 0;
  }
};
