// The instructions of a large matrix product: bulk copies of panels, and wgmma on panels. tests/emulator has this same
// interface for a CPU.
#pragma once

#include "panel.cuh"

// tensor_map.py makes it. It must lie in a kernel's argument, and that must be `__grid_constant__`.
struct alignas(64) TensorMap {
  char bytes[128];
};

// Start to copy the panel whose corner is tensor[matrix, row, column], with zeros for what lies outside the tensor. Its
// bytes count towards the barrier. The map says how many rows it has.
template <int ROWS>
DEVICE void start_panel_copy(Strips<SIDE, ROWS>& to, const TensorMap& tensor, int matrix, int row, int column,
                             Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(shared_address(&to)),
      "l"(&tensor), "r"(column), "r"(row), "r"(matrix), "r"(shared_address(&barrier))
      : "memory");
}

// Likewise to that place in every program of the cluster, where it counts towards that program's barrier.
DEVICE void start_panel_copy_to_all(Panel& to, const TensorMap& tensor, int matrix, int row, int column,
                                    Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(&to)),
      "l"(&tensor), "r"(column), "r"(row), "r"(matrix), "r"(shared_address(&barrier)), "h"(u16((1 << CLUSTER) - 1))
      : "memory");
}

// Ask L2 for that panel.
DEVICE void prefetch_panel(const TensorMap& tensor, int matrix, int row, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&tensor), "r"(column), "r"(row),
               "r"(matrix));
}

// Start to copy a panel to tensor[matrix, row, column], without what lies outside the tensor. It is a store as those of
// `start_store` are.
DEVICE void start_panel_store(const TensorMap& tensor, int matrix, int row, int column, const Panel& from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&tensor),
               "r"(column), "r"(row), "r"(matrix), "r"(shared_address(&from))
               : "memory");
}

// Start to copy shared memory to global memory, after `finish_writing`. The source is in use until `finish_stores`.
DEVICE void start_store(void* to, const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(shared_address(from)),
               "r"(bytes)
               : "memory");
}
DEVICE void end_store_group() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
DEVICE void finish_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// x + row * stride, in one instruction that stays where it is written. The stride is below 2^30.
DEVICE const u16* row_of(const u16* x, int row, int stride) {
  asm volatile("mad.wide.s32 %0, %1, %2, %0;" : "+l"(x) : "r"(row), "r"(2 * stride));
  return x;
}

// This thread arrives, by itself, once all that it has begun with `start_copy` has landed.
DEVICE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Returns the counter, and adds one to it. After `count` draws it is zero again.
DEVICE int draw_ticket(u32* counter, int count) { return atomicInc(counter, count - 1); }

// A bf16 product of four neighbouring warps at once, in the background: total [64, 256] = a b, plus the old total if
// `adds`. It takes the 16 terms of that slice of the sum. `a` is one panel and `b` is four. The sum runs along the rows
// of a panel, or down its columns if it is TRANSPOSED.
template <bool A_TRANSPOSED, bool B_TRANSPOSED>
DEVICE void start_wide_product(float* total, const Panel* a, const Panel* b, int slice, bool adds) {
  constexpr u32 NEXT_PANEL = sizeof(Panel) / 16 << 16;
  const u32 a_start = (A_TRANSPOSED ? a->rows(slice) : a->columns(slice)) + NEXT_PANEL;
  const u32 b_start = (B_TRANSPOSED ? b->rows(slice) : b->columns(slice)) + NEXT_PANEL;
  asm volatile(
      "{.reg .b64 a, b; .reg .pred adds; mov.b64 a, {%128, %130}; mov.b64 b, {%129, %130}; setp.ne.b32 adds, %131, 0;"
      " wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16"
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
      " %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
      " %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
      " %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63,"
      " %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79,"
      " %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95,"
      " %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111,"
      " %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127},"
      " a, b, adds, 1, 1, %132, %133;}"
      : EIGHT((total + 0)), EIGHT((total + 8)), EIGHT((total + 16)), EIGHT((total + 24)), EIGHT((total + 32)),
        EIGHT((total + 40)), EIGHT((total + 48)), EIGHT((total + 56)), EIGHT((total + 64)), EIGHT((total + 72)),
        EIGHT((total + 80)), EIGHT((total + 88)), EIGHT((total + 96)), EIGHT((total + 104)), EIGHT((total + 112)),
        EIGHT((total + 120))
      : "r"(a_start), "r"(b_start), "n"(LAYOUT), "r"(int(adds)), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED))
      : "memory");
}

// As `end_products`, and then wait for all products but those that it has just ended.
DEVICE void end_products_and_finish_earlier() {
  end_products();
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}
