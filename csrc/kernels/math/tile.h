// The register-tiled fp32 product of two blocks that lie in cache: the core of matmul and of attention.
#pragma once

#include "access.h"

namespace gpt_static {
namespace {

// The sums, one row of b and one broadcast of a fill the registers: 32 with AVX-512, else 16.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;
constexpr int kTileColumns = kTileVectors * kLanes;

// Element (i, k) is data[i * row_stride + k * depth_stride], so either layout is read in place.
struct LeftBlock {
  const float* data;
  int64_t row_stride, depth_stride;
};

// Panels of kTileColumns columns. The default stride is that of a plain matrix. Rows must be whole vectors.
struct RightBlock {
  const float* data;
  int64_t depth_stride, panel_stride = kTileColumns;
};

struct Product {
  int64_t rows, columns, depth;
  LeftBlock a;
  RightBlock b;
  float* c;
  int64_t c_stride;
  bool accumulate = false;
  const float* bias = nullptr;  // Whole vectors.
};

// Each element is one chain of multiply-adds in order of depth, whatever tile it falls in.
template <int kRows, int kVectors>
void multiply_tile(const Product& p, int64_t row, int64_t column) {
  const int64_t row_stride = p.a.row_stride, a_step = p.a.depth_stride, b_step = p.b.depth_stride,
                c_stride = p.c_stride;
  const float* a = p.a.data + row * row_stride;
  const float* b = p.b.data + column / kTileColumns * p.b.panel_stride;
  float* c = p.c + row * c_stride + column;
  Vec sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = Vec{};
      __builtin_prefetch(c + i * c_stride + j * kLanes, 1);
    }
  }
#pragma GCC unroll 2
  for (int64_t left = p.depth; left > 0; --left, a += a_step, b += b_step) {
    Vec b_row[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) b_row[j] = load(b + j * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
      const Vec factor = splat(a[i * row_stride]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] += factor * b_row[j];
    }
  }
  const int last_lanes = smaller(kLanes, p.columns - column - (kVectors - 1) * kLanes);
  const float* bias = p.bias;
  const bool accumulate = p.accumulate;
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      const int lanes = j == kVectors - 1 ? last_lanes : kLanes;
      float* to = c + i * c_stride + j * kLanes;
      Vec sum = sums[i][j];
      if (bias) sum += load(bias + column + j * kLanes);
      if (accumulate) sum += load(to, lanes);
      store(to, sum, lanes);
    }
  }
}

using TileFunction = void (*)(const Product&, int64_t, int64_t);

template <int kRows = kTileRows, int kVectors = kTileVectors>
ALWAYS_INLINE TileFunction tile_function(int64_t rows, int64_t columns) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_function<kRows - 1, kVectors>(rows, columns);
  }
  if constexpr (kVectors > 1) {
    if (columns <= (kVectors - 1) * kLanes) return tile_function<kRows, kVectors - 1>(rows, columns);
  }
  return multiply_tile<kRows, kVectors>;
}

// Calls before_tile() ahead of each tile.
template <class Hook>
void multiply(const Product& p, Hook before_tile) {
  for (int64_t row = 0; row < p.rows; row += kTileRows) {
    for (int64_t column = 0; column < p.columns; column += kTileColumns) {
      before_tile();
      tile_function(p.rows - row, p.columns - column)(p, row, column);
    }
  }
}

OUT_OF_LINE void multiply(const Product& p) {
  multiply(p, [] {});
}

}  // namespace
}  // namespace gpt_static
