// A finished tile is held as bf16, and an epilogue writes it out part by part while the tensor cores work on the next.
//
// Each warp has 16 rows of it. They pass through the warp's own shared memory in batches: the upper 8 rows and then the
// lower 8, each whole or in two halves. The batches that are still to come wait in registers.
#pragma once

#include "pipeline.cuh"

constexpr int GROUP = 4 * PIECE;  // The four lanes that share a row have a piece each of this many columns.
constexpr int GROUPS = COLUMNS / GROUP;

DEVICE int first_row_of_warp() { return threadIdx.x / 32 * 16; }

// One warp's batch. The spare piece in each row keeps the rows in different banks.
template <int BATCH_GROUPS>
struct Batch {
  Words rows[8][4 * BATCH_GROUPS + 1];
  DEVICE Words own_piece(int group) const { return rows[lane() / 4][4 * group + lane() % 4]; }
};

// An epilogue has these members:
//   BATCH_GROUPS, and PARTS: how wide a batch is, and in how many parts it is written;
//   STORES_IN_BULK: whether it reads a batch with `start_store`;
//   Corner: what a thread must remember of where a tile goes;
//   memory->batches: a batch for each warp;
//   start(corner), for a new tile; and write(corner, batch, which batch, which part).
template <class Epilogue>
struct Held {
  static constexpr int WIDTH = Epilogue::BATCH_GROUPS, BATCHES = 2 * GROUPS / WIDTH, PARTS = BATCHES * Epilogue::PARTS;
  Epilogue epilogue;
  Words groups[BATCHES][WIDTH];
  typename Epilogue::Corner corner;
  u32 written = PARTS;

  DEVICE Batch<WIDTH>& batch() { return epilogue.memory->batches[threadIdx.x / 32]; }

  DEVICE void free_batch() {
    if (Epilogue::STORES_IN_BULK) finish_stores();
    sync_warp();
  }
  DEVICE void fill_batch(const Words* from) {
    EACH(i, WIDTH) store_matrices(&batch().rows[lane() % 8][4 * i + lane() / 8], from[i]);
  }

  DEVICE void take(const float* total, typename Epilogue::Corner where) {
    free_batch();
    EACH(i, 2 * GROUPS) {
      const float* first = total + 16 * (i % GROUPS) + 2 * (i / GROUPS);
      EACH(word, 4) groups[i / WIDTH][i % WIDTH][word] = pair(first[4 * word], first[4 * word + 1]);
    }
    fill_batch(groups[0]);
    corner = where;
    written = 0;
    epilogue.start(corner);
  }

  DEVICE void write_part() {
    const int which = written / Epilogue::PARTS, part = written % Epilogue::PARTS;
    if (part == 0) {
      free_batch();
      // An index that is not a constant would send the registers to memory.
      EACH(later, BATCHES - 1)
        if (which == later + 1) fill_batch(groups[later + 1]);
      Epilogue::STORES_IN_BULK ? finish_writing() : sync_warp();
    }
    epilogue.write(corner, batch(), which, part);
    ++written;
  }

  // Writes what is due after that many of the next tile's steps. The parts are spread evenly over them.
  DEVICE void write_due(int done, int steps) {
    UNROLLED(1)
    while (written < PARTS && written * steps < done * PARTS) write_part();
  }

  DEVICE void write_rest() {
    write_due(1, 1);
    free_batch();
  }
};

// The epilogue that stores a tile as it is, in a dense matrix. Each row is one bulk copy.
struct Store {
  static constexpr int BATCH_GROUPS = GROUPS, PARTS = 1;
  static constexpr bool STORES_IN_BULK = true;
  struct Memory {
    Batch<BATCH_GROUPS> batches[MULTIPLYING_WARPS];
  };
  struct Corner {
    int row, column;  // Lane l stores row l of its warp. Its `row` is -1 if it has none.
  };
  Memory* memory;
  u16* out;
  int width;

  // `target(row)` says where a row of the tile goes.
  template <class Target>
  static DEVICE Corner corner_of(const Tile& tile, Target target) {
    const int row = first_row_of_warp() + lane();
    return {lane() < 16 && row < tile.height ? target(row) : -1, tile.column};
  }

  DEVICE void start(const Corner&) {}
  DEVICE void write(const Corner& corner, const Batch<BATCH_GROUPS>& batch, int half, int) {
    if (corner.row >= 0 && lane() / 8 == half) {
      start_store(out + i64(corner.row) * width + corner.column, batch.rows[lane() % 8],
                  2 * lesser(COLUMNS, width - corner.column));
    }
    end_store_group();
  }
};
