// Short arrays that live in registers, and move to and from memory in one access.
#pragma once

using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

template <class T, int N>
struct alignas(sizeof(T) * N) Vec {
  T items[N];
  DEVICE T& operator[](int i) { return items[i]; }
  DEVICE T operator[](int i) const { return items[i]; }
};
using Words = Vec<u32, 4>;
using Floats = Vec<float, 4>;

template <class T>
DEVICE T& at(const void* p, int index = 0) {
  return ((T*)p)[index];
}

DEVICE int lane() { return threadIdx.x % 32; }

// A loop that indexes registers must be unrolled, or they move to memory.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define PRAGMA(text) _Pragma(#text)
#define UNROLLED(times) PRAGMA(unroll times)
