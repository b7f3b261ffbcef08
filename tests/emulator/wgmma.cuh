// torch_impl/cuda/wgmma.cuh for a CPU, written from the PTX manual. Copies and products happen as late as they may.
#pragma once

#include "panel.cuh"

#define __grid_constant__

struct alignas(64) TensorMap {
  u16* data;
  i64 shape[3], strides[2], box_rows;
  char unused[72];
};

// What is on its way to a byte of shared memory waits at the same offset here.
inline char in_flight[CLUSTER * SHARED_BYTES];
inline char* waiting_for(void* to) { return in_flight + ((char*)to - *dynamic_shared); }

// Address bits 7 to 9 are added to bits 4 to 6, without carry.
inline u16& swizzled(const void* panels, int row, int column) {
  const u32 place = 128 * row + 2 * column;
  return at<u16>((char*)panels + (place ^ place >> 3 & 0x70));
}

template <int ROWS>
void start_panel_copy(Strips<SIDE, ROWS>& to, const TensorMap& tensor, int matrix, int row, int column,
                      Barrier& barrier) {
  const auto within = [&](i64 index, int axis) { return 0 <= index && index < tensor.shape[axis]; };
  if (!tensor.data || tensor.box_rows > ROWS || column % PIECE) __builtin_trap();
  const u32 bytes = tensor.box_rows * 2 * SIDE;
  EACH(i, tensor.box_rows)
    EACH(j, SIDE) {
      const bool present = within(matrix, 0) && within(row + i, 1) && within(column + j, 2);
      const i64 offset = matrix * tensor.strides[0] + (row + i) * tensor.strides[1] + column + j;
      swizzled(waiting_for(&to), i, j) = present ? tensor.data[offset] : 0;
    }
  memset(&to, 0xff, bytes), ++arrivals;
  under_way.push_back({&to, &barrier, waiting_for(&to), bytes});
}

inline void start_panel_copy_to_all(Panel& to, const TensorMap& tensor, int matrix, int row, int column,
                                    Barrier& barrier) {
  EACH(rank, CLUSTER)
    start_panel_copy(at<Panel>(address_in(rank, &to)), tensor, matrix, row, column,
                     at<Barrier>(address_in(rank, &barrier)));
}

inline void prefetch_panel(const TensorMap&, int, int, int) {}

// A store reads its source as late as it may, and is lost if its thread ends without waiting for it.
inline std::vector<std::function<void()>> open_stores[CLUSTER * 1024], stores[CLUSTER * 1024];
inline void start_panel_store(const TensorMap& tensor, int matrix, int row, int column, const Panel& from) {
  if (matrix < 0 || matrix >= tensor.shape[0] || row < 0 || column < 0) __builtin_trap();
  open_stores[running].push_back([=, &tensor, &from] {
    u16* corner = tensor.data + matrix * tensor.strides[0] + row * tensor.strides[1] + column;
    EACH(i, std::min<i64>(SIDE, tensor.shape[1] - row))
      EACH(j, std::min<i64>(SIDE, tensor.shape[2] - column)) corner[i * tensor.strides[1] + j] = swizzled(&from, i, j);
  });
}
inline void start_store(void* to, const void* from, u32 bytes) {
  if ((i64(to) | i64(from) | bytes) % 16) __builtin_trap();
  open_stores[running].push_back([=] { memcpy(to, from, bytes); });
}
inline void end_store_group() {
  for (auto& x : std::exchange(open_stores[running], {})) stores[running].push_back(x);
}
inline void finish_stores() {
  for (auto& x : std::exchange(stores[running], {})) x();
}

inline const u16* row_of(const u16* x, int row, int stride) { return x + i64(row) * stride; }

inline void arrive_after_copies(Barrier& barrier) {
  const std::vector<Copy> copies = std::exchange(self().groups.back(), {});
  for (const Copy& copy : copies) {
    memcpy(waiting_for(copy.to), copy.bytes, 16);
    under_way.push_back({copy.to, &barrier, waiting_for(copy.to), 16});
  }
  barrier.count(1, 16 * copies.size());
}

inline int draw_ticket(u32* counter, int count) {
  return std::exchange(*counter, *counter + 1 >= count ? 0 : *counter + 1);
}

template <bool DOWN_COLUMNS>
float term_of(const Panel* panels, int index, int term) {
  return from_bf16(DOWN_COLUMNS ? swizzled(panels + index / SIDE, term, index % SIDE) : swizzled(panels, index, term));
}

template <bool A_TRANSPOSED, bool B_TRANSPOSED>
void start_wide_product(float* total, const Panel* a, const Panel* b, int slice, bool adds) {
  self().open_products.push_back([=] {
    float rows[2][16], column[16];
    EACH(half, 2)
      EACH(k, 16) {
        const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half;
        rows[half][k] = term_of<A_TRANSPOSED>(a, row, 16 * slice + k);
      }
    EACH(j, 64) {
      EACH(k, 16) column[k] = term_of<B_TRANSPOSED>(b, j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2, 16 * slice + k);
      EACH(half, 2) {
        float& entry = total[j / 2 * 4 + 2 * half + j % 2];
        double sum = adds ? entry : 0;
        EACH(k, 16) sum += rows[half][k] * column[k];
        entry = sum;
      }
    }
  });
}

inline void end_products_and_finish_earlier() { finish_products(), end_products(); }
