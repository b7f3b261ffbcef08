// torch_impl/cuda/ptx.cuh for a CPU, written from the PTX manual. Shared memory starts as NaN, and so does the
// target of a copy until its thread has waited for it.
#pragma once
#include <cmath>
#include <list>
#include <utility>

#include "threads.h"

#define DEVICE inline
#define KERNEL(threads, programs)              \
  constexpr unsigned MOST_THREADS = (threads); \
  void

#include "vec.cuh"

alignas(1024) inline char dynamic_shared[CLUSTER][SHARED_BYTES];
inline char* shared_memory() { return dynamic_shared[blockIdx.x % CLUSTER]; }

// What is sent lands as late as it can: when a thread waits at its barrier.
struct Sent {
  void *to, *barrier;
  const void* from;
  u32 bytes;
};
inline std::list<Sent> under_way;

template <class Arguments>
int run_kernel(void (*kernel)(Arguments), unsigned most, unsigned programs, unsigned count, const char* bytes) {
  if (count > most || programs % CLUSTER) return 1;
  Arguments arguments;
  memcpy(&arguments, bytes, sizeof(arguments));
  body = [&] { kernel(arguments); };
  for (unsigned first = 0; first < programs; first += CLUSTER) {
    memset(dynamic_shared, 0xff, sizeof(dynamic_shared));
    blockIdx.x = first, under_way.clear();
    if (!run_cluster(CLUSTER * count)) return 2;
  }
  return 0;
}

inline void sync_warp() { wait_as(Thread::AT_WARP); }
#if CLUSTER == 1  // In a cluster, it would wait for the other programs too.
inline void sync_block() { wait_as(Thread::AT_BLOCK); }
#endif
inline float from_lane(float x, int lane) { return from_all_lanes(x)[lane]; }
inline float exchange(float x, int bits) { return from_lane(x, threadIdx.x % 32 ^ bits); }
inline bool in_any_lane(bool x) { return memchr(from_all_lanes(x), true, 32); }
inline u32 thread_anew() { return threadIdx.x; }
inline int uniform(int x) { return from_all_lanes(x)[0]; }

struct alignas(8) Barrier {
  unsigned char expected, missing, rounds, unset;
  int bytes;
  void expect(int warps) { *this = {(unsigned char)warps, (unsigned char)warps}; }
  void count(int warps, int more_bytes) {
    ++arrivals, missing -= warps, bytes += more_bytes;
    if (!missing && !bytes) missing = expected, ++rounds;
  }
};
inline void arrive_expecting(Barrier& barrier, u32 bytes) {
  sync_warp();
  if (threadIdx.x % 32 == 0) barrier.count(1, bytes);
  sync_warp();
}
inline void arrive(Barrier& barrier) { arrive_expecting(barrier, 0); }
inline void wait_for(Barrier& barrier, u32 round) {
  const auto lands = [&](const Sent& x) {
    if (x.barrier == &barrier) memcpy(x.to, x.from, x.bytes), barrier.count(0, -x.bytes);
    return x.barrier == &barrier;
  };
  while (under_way.remove_if(lands), barrier.unset || barrier.rounds % 2 == round % 2) wait_as(Thread::AT_BARRIER);
}

inline void sync_cluster() { wait_as(Thread::AT_BLOCK); }
inline char* address_in(int rank, const void* p) { return &dynamic_shared[rank][(char*)p - shared_memory()]; }
inline void arrive_in(int rank, Barrier& barrier) { arrive(at<Barrier>(address_in(rank, &barrier))); }
inline void arrive_in_all(Barrier& barrier) {
  EACH(rank, CLUSTER) arrive_in(rank, barrier);
}
inline void finish_writing() { sync_warp(); }
inline void send(int rank, void* to, const void* from, u32 bytes, Barrier& barrier) {
  memset(address_in(rank, to), 0xff, bytes), ++arrivals;
  under_way.push_back({address_in(rank, to), address_in(rank, &barrier), from, bytes});
}
template <int COUNT>
void take_registers() {}
template <int COUNT>
void give_registers() {}

inline float as_float(u32 x) { return at<float>(&x); }
inline u32 as_bits(float x) { return at<u32>(&x); }
inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? 0 * x : x; }
inline float two_to(float x) { return flushed(exp2f(x)); }
inline float reciprocal(float x) { return flushed(1 / flushed(x)); }
inline float inverse_root(float x) { return 1 / sqrtf(flushed(x)); }
inline float max_or_nan(float x, float y) { return x != x || x > y ? x : y; }

inline u32 without_bits(float x, int count) {  // to the nearest, ties to even
  const u32 bits = as_bits(x);
  return (x != x ? 0x7fffffff : bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count << count;
}
inline float to_tf32(float x) { return as_float(without_bits(x, 13)); }
inline float from_bf16(u16 x) { return as_float(u32(x) << 16); }
inline float from_fp16(u16 x) { return at<_Float16>(&x); }
inline u32 pair(float first, float second) { return without_bits(first, 16) >> 16 | without_bits(second, 16); }
inline u32 pair_fp16(float first, float second) {
  const _Float16 x[2] = {_Float16(first), _Float16(second)};
  return at<u32>(x);
}
inline u32 max_or_nan_fp16(u32 x, u32 y) {
  return pair_fp16(max_or_nan(from_fp16(x), from_fp16(y)), max_or_nan(from_fp16(x >> 16), from_fp16(y >> 16)));
}
inline u32 multiply_pairs(u32 x, u32 y) {
  return pair(from_bf16(x) * from_bf16(y), from_bf16(x >> 16) * from_bf16(y >> 16));
}
inline u32 multiply_pairs_fp16(u32 x, u32 y) {
  return pair_fp16(from_fp16(x) * from_fp16(y), from_fp16(x >> 16) * from_fp16(y >> 16));
}

inline void let_the_next_kernel_start() {}
inline void wait_for_the_kernel_before() {}
inline void prefetch(const void*) {}
inline void store_if(bool wanted, void* to, Words x) {
  if (wanted) at<Words>(to) = x;
}
inline void start_copy(void* to, const void* from, bool present) {
  Copy copy = {to};
  const Words source = present ? at<Words>(from) : Words{};  // The build traps an access that is not aligned.
  memcpy(copy.bytes, &source, 16);
  at<Words>(to) = {~0u, ~0u, ~0u, ~0u};
  self().groups.back().push_back(copy);
}
inline void end_copy_group() { self().groups.emplace_back(); }
template <int PENDING>
void finish_copies() {
  for (auto& groups = self().groups; groups.size() > PENDING + 1; groups.pop_front())
    for (const Copy& copy : groups.front()) memcpy(copy.to, copy.bytes, 16);
}

// Half `i` of word `m` of this lane's matrices.
inline u16& matrix_entry(Words* const* rows, int m, int i, bool transposed) {
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i;
  return at<u16>(rows[8 * m + (transposed ? column : row)], transposed ? row : column);
}
inline Words move_matrices(const void* row, bool transposed, const Words* stored) {
  Words* const* rows = from_all_lanes(&at<Words>(row));
  Words x;
  EACH(i, 8) {
    u16& entry = matrix_entry(rows, i / 2, i % 2, transposed);
    if (stored) entry = at<u16>(stored, i);
    at<u16>(&x, i) = entry;
  }
  from_all_lanes(0);
  return x;
}
inline Words load_matrices(const void* row) { return move_matrices(row, false, nullptr); }
inline Words load_transposed(const void* row) { return move_matrices(row, true, nullptr); }
inline void store_matrices(void* row, Words x) { move_matrices(row, false, &x); }
inline void store_transposed(void* row, Words x) { move_matrices(row, true, &x); }

// A word holds `PER_WORD` neighbouring terms of the sum, and `decode` gives one of them.
template <int PER_WORD, class Decode>
void multiply(float* c, Words a, u32 b0, u32 b1, Decode decode) {
  struct Operands {
    float a[4][PER_WORD], b[2][PER_WORD];
  } mine;
  EACH(i, PER_WORD) {
    EACH(w, 4) mine.a[w][i] = decode(a[w], i);
    mine.b[0][i] = decode(b0, i), mine.b[1][i] = decode(b1, i);
  }
  const Operands* all = from_all_lanes(mine);
  EACH(e, 4) {
    const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + e % 2;
    double sum = c[e];
    EACH(half, 2)
      EACH(t, 4)
        EACH(i, PER_WORD) {
          sum += double(all[4 * row + t].a[e / 2 + 2 * half][i]) * all[4 * column + t].b[half][i];
        }
    c[e] = sum;
  }
}
inline void mma(float* c, Words a, u32 b0, u32 b1) {
  multiply<2>(c, a, b0, b1, [](u32 x, int i) { return from_bf16(x >> 16 * i); });
}
inline void mma_fp16(float* c, Words a, u32 b0, u32 b1) {
  multiply<2>(c, a, b0, b1, [](u32 x, int i) { return from_fp16(x >> 16 * i); });
}
inline void mma_tf32(float* c, Words a, u32 b0, u32 b1) {
  multiply<1>(c, a, b0, b1, [](u32 x, int) { return as_float(x & ~0x1fffu); });
}

inline u32 piece_number(const void* p) { return ((char*)p - shared_memory()) / 16; }

// A product in the background runs as late as it can. Address bits 7 to 9 are added to bits 4 to 6, without carry.
template <bool DOWN_COLUMNS>
u32 word_of_panel(u32 y, int eighth, int half) {
  const int column = 8 * eighth + threadIdx.x % 32 / 4, term = 8 * half + threadIdx.x % 4 * 2;
  const auto entry = [&](int term) -> u32 {
    const u32 place = 16 * y + (DOWN_COLUMNS ? 128 * term + 2 * column : 128 * column + 2 * term);
    return at<u16>(shared_memory() + (place ^ place >> 3 & 0x70));
  };
  return entry(term) | entry(term + 1) << 16;
}
inline void start_product(float* c, float* d, Words a, u32 y) {
  self().open_products.push_back([=] {
    EACH(n, 4) mma((n < 2 ? c : d) + n % 2 * 4, a, word_of_panel<false>(y, n, 0), word_of_panel<false>(y, n, 1));
  });
}
template <bool DOWN_COLUMNS = false, int SIGN = 1>
void start_square_product(float* total, Words a, u32 y) {
  if (SIGN < 0)
    EACH(w, 4) a[w] ^= 0x80008000;
  self().open_products.push_back([=] {
    EACH(n, 8) mma(total + 4 * n, a, word_of_panel<DOWN_COLUMNS>(y, n, 0), word_of_panel<DOWN_COLUMNS>(y, n, 1));
  });
}
inline void begin_products() {}
inline void end_products() {
  for (auto& x : std::exchange(self().open_products, {})) self().products.push_back(x);
}
inline void finish_products() {
  for (auto& x : std::exchange(self().products, {})) x();
}
inline void pin(float*) {}
inline void pin(Words&) {}
