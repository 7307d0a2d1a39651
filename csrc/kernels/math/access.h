// Loads that widen to fp32 and stores that narrow from it. The maths reaches tensors only through these, so one
// compiled kernel serves every dtype, at the price of a branch that is always predicted.
#pragma once

#include "../kernels.h"
#include "loops.h"

namespace gpt_static {
namespace {

// Lanes past the first `lanes` load as zero and are not stored.
ALWAYS_INLINE Vec load(const float* from, int lanes = kLanes) {
  return lanes == kLanes ? Vec(*reinterpret_cast<const UnalignedVec*>(from)) : load_first(from, lanes);
}

ALWAYS_INLINE void store(float* to, Vec v, int lanes = kLanes) {
  if (lanes != kLanes) return store_first(to, v, lanes);
  *reinterpret_cast<UnalignedVec*>(to) = v;
}

// For vectors of elements narrower than a float.
template <class Narrow>
ALWAYS_INLINE Narrow load_narrow(const void* from, int lanes) {
  Narrow v{};
  std::memcpy(&v, from, lanes * sizeof(v[0]));
  return v;
}

template <class Narrow>
ALWAYS_INLINE void store_narrow(void* to, Narrow v, int lanes) {
  std::memcpy(to, &v, lanes * sizeof(v[0]));
}

ALWAYS_INLINE Shorts to_bfloat16(Vec v) {
  const Bits bits = (Bits)v, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  // Rounding could carry a NaN over into infinity or zero.
  return __builtin_convertvector(v != v ? Bits{} + 0x7fc0 : nearest_even, Shorts);
}

ALWAYS_INLINE Vec load(Input from, int64_t index, int lanes = kLanes) {
  if (__builtin_expect(from.type == Dtype::kFloat32, 1))
    return load(static_cast<const float*>(from.data) + index, lanes);
  const Shorts v = load_narrow<Shorts>(static_cast<const uint16_t*>(from.data) + index, lanes);
  return from.type == Dtype::kBfloat16 ? (Vec)(extend(v) << 16) : from_float16(v);
}

ALWAYS_INLINE void store(Output to, int64_t index, Vec v, int lanes = kLanes) {
  if (__builtin_expect(to.type == Dtype::kFloat32, 1)) return store(static_cast<float*>(to.data) + index, v, lanes);
  store_narrow(static_cast<uint16_t*>(to.data) + index, to.type == Dtype::kBfloat16 ? to_bfloat16(v) : to_float16(v),
               lanes);
}

constexpr int64_t element_bytes(Dtype type) { return type == Dtype::kFloat32 ? 4 : 2; }
constexpr Input input(const float* data) { return {data, Dtype::kFloat32}; }
constexpr Input input(Output written) { return {written.data, written.type}; }
constexpr Output output(float* data) { return {data, Dtype::kFloat32}; }

inline Input operator+(Input x, int64_t elements) {
  return {static_cast<const char*>(x.data) + elements * element_bytes(x.type), x.type};
}
inline Output operator+(Output x, int64_t elements) {
  return {static_cast<char*>(x.data) + elements * element_bytes(x.type), x.type};
}

// Copies [rows, columns] into fp32 scratch, filling each row's last vector with zeros.
OUT_OF_LINE void widen(int64_t rows, int64_t columns, Input from, int64_t from_stride, float* to, int64_t to_stride) {
  if (from.type == Dtype::kFloat32 && columns % kLanes == 0) {
    // Rows are short, so the tests that the general loop makes for each vector would cost more than the copy.
    for (const float* first = static_cast<const float*>(from.data); rows > 0; --rows) {
      for (int64_t j = 0; j < columns; j += kLanes) store(to + j, load(first + j));
      first += from_stride, to += to_stride;
    }
    return;
  }
  for (int64_t row = 0; row < rows; ++row) {
    for_vectors(0, columns, [=](int64_t j, int lanes) {
      store(to + row * to_stride + j, load(from, row * from_stride + j, lanes));
    });
  }
}

// Copies [rows, columns] into fp32 scratch as [columns, rows], filling each new row's last vector with zeros.
OUT_OF_LINE void widen_transposed(int64_t rows, int64_t columns, Input from, int64_t from_stride, float* to,
                                  int64_t to_stride) {
  for (int64_t row = 0; row < rows; row += kLanes) {
    const int64_t height = smaller(kLanes, rows - row);
    int64_t column = 0;
    Vec block[kLanes];
    if (height == kLanes && from.type == Dtype::kFloat32) {
      // Free of branches, this block stays in registers.
      for (const float* first = static_cast<const float*>(from.data) + row * from_stride; column + kLanes <= columns;
           column += kLanes) {
        Vec whole[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) whole[i] = load(first + i * from_stride + column);
        transpose(whole);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) store(to + (column + i) * to_stride + row, whole[i]);
      }
    }
    for_vectors(column, columns, [&](int64_t j, int lanes) {
#pragma GCC unroll 1
      for (int i = 0; i < kLanes; ++i) block[i] = i < height ? load(from, (row + i) * from_stride + j, lanes) : Vec{};
      transpose(block);
      for (int i = 0; i < lanes; ++i) store(to + (j + i) * to_stride + row, block[i]);
    });
  }
}

// Copies [rows, columns] out of fp32 scratch whose rows are whole vectors.
OUT_OF_LINE void narrow(int64_t rows, int64_t columns, const float* from, int64_t from_stride, Output to,
                        int64_t to_stride) {
  for (int64_t row = 0; row < rows; ++row) {
    for_vectors(0, columns, [=](int64_t j, int lanes) {
      store(to, row * to_stride + j, load(from + row * from_stride + j), lanes);
    });
  }
}

inline void clear(float* data, int64_t count) { std::memset(data, 0, count * sizeof(float)); }

}  // namespace
}  // namespace gpt_static
