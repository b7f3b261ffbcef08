// A chunk in shared memory, and its blocks of 16 x 16 in a warp's registers.
#pragma once
#include "ptx.cuh"

constexpr int C = 64;      // tokens in a chunk
constexpr int BLOCKS = 4;  // of 16 tokens
#ifndef FEWEST_CHANNELS
#define FEWEST_CHANNELS 64
#endif
// The channels of a key, and of the values that are taken at once
constexpr int D = KEYS > 128 ? 256 : KEYS > 64 ? 128 : FEWEST_CHANNELS;

// Heads of other sizes are filled up with zeros as they are loaded. Global memory holds only the real channels.
constexpr bool PADDED = KEYS != D || VALUES % D;
DEVICE bool is_key(int channel) { return KEYS == D || channel < KEYS; }
DEVICE bool is_value(int channel) { return !PADDED || channel < VALUES; }

enum { ABSENT, FP32, BF16, FP16 };
template <int DTYPE = BF16>
DEVICE float half_of(u32 pair, int which) {
  return DTYPE == FP16 ? from_fp16(u16(pair >> 16 * which)) : as_float(which ? pair & 0xffff0000u : pair << 16);
}
template <int DTYPE>
DEVICE u32 pair_in(float first, float second) {
  return DTYPE == FP16 ? pair_fp16(first, second) : pair(first, second);
}

// Rows are 16 bytes longer than their data, so that eight of them cover all banks.
template <int ROWS, int BYTES = 2 * D>
struct alignas(16) Tile {
  static constexpr int PIECES = BYTES / 16;  // in a row
  char rows[ROWS][BYTES + 16];

  DEVICE char* piece(int row, int index) { return rows[row] + 16 * index; }
  template <int DTYPE>
  DEVICE float number(int row, int column) const {
    return DTYPE == FP32 ? at<float>(rows[row], column) : half_of<DTYPE>(at<u16>(rows[row], column), 0);
  }

  // What this lane gives `load_matrices` or `load_transposed` for the block at a row and a 16-bit column.
  // Its four quarters come down the rows first, or across the columns first.
  DEVICE char* down(int row, int column) { return rows[row + lane() % 16] + 2 * column + lane() / 16 * 16; }
  DEVICE char* across(int row, int column) {
    return rows[row + lane() % 8 + lane() / 16 * 8] + 2 * column + lane() / 8 % 2 * 16;
  }
};

// Rows in global memory, of which the first `count` exist, and of each the first `bytes`.
struct Rows {
  char* first;
  i64 stride;
  int count, bytes;
  DEVICE char* operator[](int row) const { return first + row * stride; }
  DEVICE Rows from(int row) const { return {(*this)[row], stride, count - row, bytes}; }
  DEVICE bool has_byte(int byte) const { return !PADDED || byte < bytes; }
  // The column is one of 16 bits.
  DEVICE Rows right_of(int column) const { return {first + 2 * column, stride, count, bytes - 2 * column}; }
  // How many rows, from that one on, have that piece of 16 bytes.
  DEVICE int count_from(int row, int piece) const { return has_byte(16 * piece) ? count - row : 0; }
};

// grad_keys.cu moves its tiles with all its threads, and has no registers to keep their addresses from chunk to chunk.
template <int THREADS>
DEVICE u32 thread_among() {
  return (THREADS > 32 ? thread_anew() : threadIdx.x) % THREADS;
}

// `THREADS` neighbours move `ROWS` rows between global memory and a tile, from its row `to` or `from` on.
template <int THREADS, int ROWS, class TileOrStrips>
DEVICE void start_loading(TileOrStrips& tile, int to, Rows source) {
  constexpr int PIECES = TileOrStrips::PIECES, STEP = THREADS / PIECES;
  const u32 thread = thread_among<THREADS>();
  const int row = thread / PIECES, piece = thread % PIECES;
  const char* p = source[row] + 16 * piece;
  EACH(i, ROWS / STEP) {
    start_copy(tile.piece(to + row + i * STEP, piece), p, i * STEP < source.count_from(row, piece));
    p += STEP * source.stride;
  }
}
template <int THREADS, int ROWS, int HEIGHT, int BYTES>
DEVICE void store_rows(Rows target, Tile<HEIGHT, BYTES>& tile, int from) {
  constexpr int PIECES = BYTES / 16, STEP = THREADS / PIECES;
  const u32 thread = thread_among<THREADS>();
  const int row = thread / PIECES, piece = thread % PIECES;
  char* p = target[row] + 16 * piece;
  Words x[ROWS / STEP];
  EACH(i, ROWS / STEP) x[i] = at<Words>(tile.rows[from + row + i * STEP], piece);
  EACH(i, ROWS / STEP) store_if(i * STEP < target.count_from(row, piece), p, x[i]), p += STEP * target.stride;
}

// A warp asks L2 for the first 16 rows.
template <int BYTES>
DEVICE void prefetch_rows(Rows x) {
  EACH(i, (BYTES + 255) / 256) {
    const int offset = 256 * i + lane() % 2 * 128;
    if (lane() / 2 < x.count && offset < BYTES) prefetch(x[lane() / 2] + offset);
  }
}

// fp32 [16, 16] as the tensor cores return it. A lane has entry e at row `row_of(e)` and column `column_of(e)`.
// Packed in pairs, in this order, the entries are the left operand of another product.
struct Block {
  float x[8] = {};
  DEVICE float& operator[](int e) { return x[e]; }
  DEVICE float operator[](int e) const { return x[e]; }
  template <int DTYPE = BF16>
  DEVICE Words packed() const {
    Words words;
    EACH(w, 4) words[w] = pair_in<DTYPE>(x[2 * w], x[2 * w + 1]);
    return words;
  }
  DEVICE Block operator*(float factor) const {
    Block product;
    EACH(e, 8) product[e] = x[e] * factor;
    return product;
  }

  // Words 0 and 1 of `right` make columns 0 to 7.
  template <int DTYPE = BF16>
  DEVICE void add_product(Words left, Words right) {
    EACH(n, 2) (DTYPE == FP16 ? mma_fp16 : mma)(x + 4 * n, left, right[2 * n], right[2 * n + 1]);
  }
  // Add x y^T where only the diagonal matters, for two left operands.
  template <int DTYPE>
  DEVICE void add_row_products(Words left, Words other) {
    add_product<DTYPE>(left, {other[0], other[2], other[1], other[3]});
  }
  // Entry (r, r) for this lane's row r in the upper (0) or lower (1) half.
  DEVICE float diagonal(int half) const {
    const int r = lane() / 4;
    return from_lane(r % 2 ? x[6 * half + 1] : x[6 * half], 4 * r + r / 2);
  }
};
template <int COUNT>
DEVICE void pin_all(Block (&x)[COUNT]) {
  EACH(i, COUNT) pin(x[i].x);
}
template <int COUNT>
DEVICE void pin_all(Words (&x)[COUNT]) {
  EACH(i, COUNT) pin(x[i]);
}
DEVICE int half_holding(int e) { return e / 2 % 2; }
// How far entry e lies from a lane's entry 0. As constants, these cost an address no instruction.
DEVICE int rows_on(int e) { return 8 * half_holding(e); }
DEVICE int columns_on(int e) { return e % 2 + e / 4 * 8; }
DEVICE int row_of(int e) { return lane() / 4 + rows_on(e); }
DEVICE int column_of(int e) { return lane() % 4 * 2 + columns_on(e); }
DEVICE Floats four_of(const Block& x, int half) {
  return {x[4 * half], x[4 * half + 1], x[4 * half + 2], x[4 * half + 3]};
}
DEVICE Block joined(Floats x, Floats y) { return {x[0], x[1], x[2], x[3], y[0], y[1], y[2], y[3]}; }
template <int DTYPE>
DEVICE Block block_of(Words packed) {
  Block x;
  EACH(e, 8) x[e] = half_of<DTYPE>(packed[e / 2], e % 2);
  return x;
}

// One number for each of a lane's columns in block b, by entry.
struct PerColumn {
  Vec<float, 2> x[2];
  PerColumn() = default;
  DEVICE PerColumn(const float* all, int b)
      : x{at<Vec<float, 2>>(all + 16 * b + column_of(0)), at<Vec<float, 2>>(all + 16 * b + column_of(4))} {}
  DEVICE float operator[](int e) const { return x[e / 4][e % 2]; }
};

// Over the four lanes that share a row.
DEVICE float sum_over_columns(float x) {
  x += exchange(x, 1);
  return x + exchange(x, 2);
}

// Sum each of N values over the N lanes that differ in the bits from `BIT` up. Those bits say which sum a lane gets.
template <int N, int BIT = 1>
DEVICE float sum_across_lanes(float* x) {
  if constexpr (N == 1) {
    return x[0];
  } else {
    const bool upper = lane() & (BIT * N / 2);
    EACH(i, N / 2) {
      const float low = x[i], high = x[i + N / 2];
      x[i] = (upper ? high : low) + exchange(upper ? low : high, BIT * N / 2);
    }
    return sum_across_lanes<N / 2, BIT>(x);
  }
}
