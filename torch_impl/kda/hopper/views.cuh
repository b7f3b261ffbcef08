// Tensors as launch.py passes them.
#pragma once
#include "tiles.cuh"

template <int DTYPE>
struct Numbers {
  char* data;
  // A thread waits for a load only when it widens the bits.
  DEVICE u32 bits(i64 i) const { return DTYPE == ABSENT ? 0 : DTYPE == FP32 ? ((u32*)data)[i] : ((u16*)data)[i]; }
  DEVICE static float widened(u32 bits) { return DTYPE == FP32 ? as_float(bits) : half_of<DTYPE>(bits, 0); }
  DEVICE float operator[](i64 i) const { return widened(bits(i)); }
  DEVICE void set(i64 i, float x) const {
    if (DTYPE == FP32) ((float*)data)[i] = x;
    else ((u16*)data)[i] = u16(pair_in<DTYPE>(x, 0));
  }
};

struct Strides {
  i64 batch, token, head;
};
struct View {  // [B, T, heads, D] with dense channels, and strides in bytes
  char* data;
  Strides strides;
  i64 bytes;  // of one token and head

  DEVICE Rows rows(i64 offset, int count) const { return {data + offset, strides.token, count, int(bytes)}; }
};

template <int DTYPE>
struct State {             // [N, HV, K, V], with strides in elements
  Numbers<DTYPE> numbers;  // null if absent
  i64 sequence, head, key, value;
  DEVICE i64 index(i64 n, int h, int k, int v) const { return n * sequence + h * head + k * key + v * value; }
};
