// Every instruction that plain C++ lacks. tests/emulator has this same interface for a CPU.
#pragma once

#define DEVICE __device__ __forceinline__
#if CLUSTER > 1  // That many neighbouring programs run at once, and can reach each other's shared memory.
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)
#else
#define IN_CLUSTERS
#endif
#define KERNEL(threads, programs) extern "C" __global__ void IN_CLUSTERS __launch_bounds__(threads, programs)

#include "vec.cuh"

extern __shared__ __align__(1024) char dynamic_shared[];
DEVICE char* shared_memory() { return dynamic_shared; }
DEVICE u32 shared_address(const void* p) { return u32(__cvta_generic_to_shared(p)); }

DEVICE void sync_warp() { __syncwarp(); }
DEVICE void sync_block() { __syncthreads(); }
DEVICE bool in_any_lane(bool x) { return __any_sync(~0u, x); }
DEVICE float from_lane(float x, int lane) { return __shfl_sync(~0u, x, lane); }
DEVICE float exchange(float x, int bits) { return __shfl_xor_sync(~0u, x, bits); }

DEVICE int uniform(int x) { return __shfl_sync(~0u, x, 0); }  // tells the compiler that the lanes agree

// threadIdx.x, read again. What is computed from it stays where it is, and holds no register all through a loop.
DEVICE u32 thread_anew() {
  u32 x;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(x));
  return x;
}

// A barrier in shared memory, for warps that take different paths. A round ends once its warps have all arrived.
struct Barrier {
  i64 state;
  DEVICE void expect(int warps) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(warps) : "memory");
  }
};
DEVICE void arrive(Barrier& barrier) {
  sync_warp();
  if (threadIdx.x % 32) return;
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}
// Until that round has ended. The next must not have.
DEVICE void wait_for(Barrier& barrier, u32 round) {
  for (u32 over = 0; !over;) {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(over)
                 : "r"(shared_address(&barrier)), "r"(round % 2)
                 : "memory");
  }
}

// A program's `rank` is its place in the cluster. None may end while another can still reach into its memory.
DEVICE void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
DEVICE u32 address_in(int rank, const void* p) {
  u32 x;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(x) : "r"(shared_address(p)), "r"(rank));
  return x;
}
DEVICE void arrive_in(int rank, Barrier& barrier) {
  sync_warp();
  if (threadIdx.x % 32) return;
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, &barrier)) : "memory");
}
DEVICE void arrive_in_all(Barrier& barrier) {
  sync_warp();
  const int rank = threadIdx.x % 32;
  if (rank >= CLUSTER) return;
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, &barrier)) : "memory");
}
// The round then also waits for this many bytes that are sent to it.
DEVICE void arrive_expecting(Barrier& barrier, u32 bytes) {
  sync_warp();
  if (threadIdx.x % 32) return;
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
               : "memory");
}
// Before `send` reads the shared memory that this warp has written.
DEVICE void finish_writing() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  sync_warp();
}
// Start to copy shared memory into another program's. The source is in use until that round of its barrier has ended.
DEVICE void send(int rank, void* to, const void* from, u32 bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   address_in(rank, to)),
               "r"(shared_address(from)), "r"(bytes), "r"(address_in(rank, &barrier))
               : "memory");
}

// Each thread of four neighbouring warps then has this many registers. Those that take wait for those that give.
template <int COUNT>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

DEVICE float as_float(u32 x) { return __uint_as_float(x); }
DEVICE u32 as_bits(float x) { return __float_as_uint(x); }

// These three flush subnormals, and are good to about 2 ulp.
DEVICE float two_to(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float inverse_root(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float max_or_nan(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
DEVICE float to_tf32(float x) {
  u32 bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return as_float(bits);
}
DEVICE float from_fp16(u16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
  return wide;
}

// A pair is two 16-bit floats in one word: bf16, unless a name says fp16.
DEVICE u32 pair(float first, float second) {
  u32 x;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(x) : "f"(first), "f"(second));
  return x;
}
DEVICE u32 pair_fp16(float first, float second) {
  u32 x;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(x) : "f"(first), "f"(second));
  return x;
}
DEVICE u32 max_or_nan_fp16(u32 x, u32 y) {
  asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}
DEVICE u32 multiply_pairs(u32 x, u32 y) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}
DEVICE u32 multiply_pairs_fp16(u32 x, u32 y) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(x) : "r"(y));
  return x;
}

// A kernel whose launch `starts_early` may begin once every program of the one before has let it. It must then wait
// for that one to end before it reads any of its results, and before it ends itself.
DEVICE void let_the_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_the_kernel_before() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

DEVICE void prefetch(const void* p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

// To global memory. Behind a branch, each of several stores would wait for its own operands.
DEVICE void store_if(bool wanted, void* to, Words x) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(to), "r"(x[0]),
               "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(int(wanted))
               : "memory");
}

// Start to copy 16 bytes to shared memory, or to clear them if the source is not `present`.
DEVICE void start_copy(void* to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}
DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait for this thread's copies, except its latest `PENDING` groups.
template <int PENDING>
DEVICE void finish_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four 8 x 8 matrices of 16-bit floats in shared memory. Lane l points to row l % 8 of matrix l / 8.
DEVICE Words load_matrices(const void* row) {
  Words x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(shared_address(row))
               : "memory");
  return x;
}
DEVICE Words load_transposed(const void* row) {
  Words x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(shared_address(row))
               : "memory");
  return x;
}
DEVICE void store_matrices(void* row, Words x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), "r"(x[0]),
               "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}
DEVICE void store_transposed(void* row, Words x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}

// c [16, 8] += a [16, 16] b [16, 8]. In tf32 the sum has 8 terms.
#define MMA(name, instruction)                                                         \
  DEVICE void name(float* c, Words a, u32 b0, u32 b1) {                                \
    asm(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));               \
  }
MMA(mma, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")
MMA(mma_fp16, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")
MMA(mma_tf32, "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32")

// Of 16 bytes each, from the start of shared memory.
DEVICE u32 piece_number(const void* p) { return shared_address(p) / 16 % 0x4000; }
constexpr u32 LAYOUT = 1 << 30 | 1024 / 16;  // swizzled by 128 bytes, with 1,024 bytes from 8 rows to the next 8

// A bf16 product of four neighbouring warps at once, in the background: c beside d [16, 32] += a y^T, where y [32, 16]
// lies in `Strips` from that piece on. Products go between `begin_products` and `end_products`, and their registers
// may not be touched until `finish_products`. `pin` keeps the compiler from moving a register's other uses across
// those.
#define EIGHT(x) "+f"(x[0]), "+f"(x[1]), "+f"(x[2]), "+f"(x[3]), "+f"(x[4]), "+f"(x[5]), "+f"(x[6]), "+f"(x[7])
DEVICE void start_product(float* c, float* d, Words a, u32 y) {
  asm volatile(
      "{.reg .b64 y; mov.b64 y, {%20, %21}; wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16"
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, y, 1, 1, 1, 0;}"
      : EIGHT(c), EIGHT(d)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(y), "n"(LAYOUT)
      : "memory");
}
// Likewise total [16, 64] += SIGN a y^T for y [64, 16], or SIGN a y for y [16, 64] if the sum runs DOWN_COLUMNS.
template <bool DOWN_COLUMNS = false, int SIGN = 1>
DEVICE void start_square_product(float* total, Words a, u32 y) {
  asm volatile(
      "{.reg .b64 y; mov.b64 y, {%36, %37}; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16"
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
      " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"
      " {%32, %33, %34, %35}, y, 1, %38, 1, %39;}"
      : EIGHT((total + 0)), EIGHT((total + 8)), EIGHT((total + 16)), EIGHT((total + 24))
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(y), "n"(LAYOUT), "n"(SIGN), "n"(int(DOWN_COLUMNS))
      : "memory");
}
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void finish_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }
DEVICE void pin(float* x) { asm volatile("" : EIGHT(x)::"memory"); }
DEVICE void pin(Words& x) { asm volatile("" : "+r"(x[0]), "+r"(x[1]), "+r"(x[2]), "+r"(x[3])::"memory"); }
