// Matrix multiplication. Each thread owns a rectangle of c. It packs a block of b that stays in its level-2 cache,
// and runs the rows of a past it. Threads never split a sum and never wait for each other.
#pragma once

#include "gemm_thin.h"
#include "tile.h"

namespace gpt_static {
namespace {

// This fixes the order of additions, so unlike the width of a block it must not depend on the cache.
constexpr int64_t kBlockDepth = 384;
// Rows of a are packed this many at a time, when they have to be: whole tiles, and an odd number of cache lines.
constexpr int64_t kStripRows = 48;
// A 16-bit c is summed in fp32 scratch, this many rows at a time.
constexpr int64_t kStagedRows = 1024;

struct Span {
  int64_t begin, size;
};

// Part `index` of `parts` nearly equal ones, cut at multiples of `unit`.
inline Span part_of(Span whole, int64_t index, int64_t parts, int64_t unit) {
  const int64_t units = divide_up(whole.size, unit), begin = units * index / parts * unit;
  return {whole.begin + begin, smaller(whole.size, units * (index + 1) / parts * unit) - begin};
}

// The most columns of b that fill no more than half of the level-2 cache.
inline int64_t block_width(int64_t k) {
  const int64_t depth = divide_up(k, divide_up(k, kBlockDepth));
  const int64_t columns = smaller(1024, level2_cache_bytes() / 2 / sizeof(float) / depth);
  return larger(1, columns / kTileColumns) * kTileColumns;
}

// Cutting rows makes threads pack the same b; cutting columns makes them read the same a.
inline int choose_row_parts(const Gemm& g, int threads) {
  constexpr int64_t kPackCost = 16, kReadCost = 8;  // For one element, in multiply-adds.
  int best = 1;
  int64_t least = INT64_MAX;
  for (int parts = threads; parts >= 1; --parts) {
    if (threads % parts != 0) continue;
    const int64_t rows = round_up(divide_up(g.m, parts), kTileRows);
    const int64_t columns = round_up(divide_up(g.n, threads / parts), kLanes);
    const int64_t cost = (rows + kPackCost) * columns + kReadCost * rows * divide_up(columns, block_width(g.k));
    if (cost < least) least = cost, best = parts;
  }
  return best;
}

inline RightBlock pack_b(const Gemm& g, Span depth, Span columns, float* packed) {
  const int64_t panel_stride = depth.size * kTileColumns;
  if (g.transpose_b) {
    for (int64_t j = 0; j < columns.size; j += kTileColumns) {
      widen_transposed(smaller(kTileColumns, columns.size - j), depth.size,
                       g.b + ((columns.begin + j) * g.k + depth.begin), g.k, packed + j * depth.size, kTileColumns);
    }
    return {packed, kTileColumns, panel_stride};
  }
  // A few rows at a time, so that both the reads and the writes run along cache lines.
  constexpr int64_t kRows = 8;
  const Input corner = g.b + (depth.begin * g.n + columns.begin);
  const int64_t stride = g.n, whole = corner.type == Dtype::kFloat32 ? columns.size / kTileColumns * kTileColumns : 0;
  for (int64_t first = 0; first < depth.size; first += kRows) {
    const int64_t last = smaller(depth.size, first + kRows);
    for (int64_t j = 0; j < whole; j += kTileColumns) {
      for (int64_t k = first; k < last; ++k) {
        const float* from = static_cast<const float*>(corner.data) + k * stride + j;
        float* to = packed + j * depth.size + k * kTileColumns;
#pragma GCC unroll 4
        for (int v = 0; v < kTileColumns; v += kLanes) store(to + v, load(from + v));
      }
    }
    for (int64_t k = first; k < last; ++k) {
      for_vectors(whole, columns.size, [=](uint64_t j, int lanes) {
        store(packed + k * kTileColumns + j / kTileColumns * panel_stride + j % kTileColumns,
              load(corner, k * stride + j, lanes));
      });
    }
  }
  return {packed, kTileColumns, panel_stride};
}

// Rows of fp32 are read in place. A transposed a is copied, or its long stride would thrash the cache.
inline LeftBlock pack_a(const Gemm& g, Span rows, Span depth, float* packed) {
  if (g.transpose_a) {
    widen(depth.size, rows.size, g.a + (depth.begin * g.m + rows.begin), g.m, packed, kStripRows);
    return {packed, 1, kStripRows};
  }
  const Input first = g.a + (rows.begin * g.k + depth.begin);
  if (first.type == Dtype::kFloat32) return {static_cast<const float*>(first.data), g.k, 1};
  widen(rows.size, depth.size, first, g.k, packed, kBlockDepth);
  return {packed, kBlockDepth, 1};
}

// Asks for a rectangle of a matrix a few cache lines at a time, so that it arrives while tiles are computed.
class Prefetcher {
 public:
  Prefetcher(Input matrix, int64_t stride, bool transposed, Span down, Span across, int64_t steps) {
    const Span rows = transposed ? across : down, columns = transposed ? down : across;
    row_ = static_cast<const char*>((matrix + (rows.begin * stride + columns.begin)).data);
    stride_ = stride * element_bytes(matrix.type);
    width_ = columns.size * element_bytes(matrix.type);
    rows_left_ = width_ > 0 ? rows.size : 0;
    lines_per_step_ = smaller(kMostLines, divide_up(rows_left_ * divide_up(width_, kLine), steps));
  }

  void step() {
    for (int64_t line = 0; line < lines_per_step_ && rows_left_ > 0; ++line) {
      __builtin_prefetch(row_ + offset_, 0, 2);
      offset_ += kLine;
      if (offset_ >= width_) offset_ = 0, row_ += stride_, --rows_left_;
    }
  }

 private:
  static constexpr int64_t kLine = 64, kMostLines = 48;
  const char* row_;
  int64_t stride_, width_, rows_left_, lines_per_step_, offset_ = 0;
};

// One block of c, whose columns fit the cache, over the whole depth.
inline void gemm_block(const Gemm& g, Span rows, Span columns) {
  const bool staged = g.c.type != Dtype::kFloat32;
  const int64_t width = round_up(columns.size, kTileColumns);
  float* bias =
      scratch(Scratch::kThread, width + kBlockDepth * (kStripRows + width) + (staged ? rows.size * width : 0));
  float* packed_a = bias + width;
  float* packed_b = packed_a + kBlockDepth * kStripRows;
  const Output target = g.c + (rows.begin * g.n + columns.begin);
  float* c = staged ? packed_b + kBlockDepth * width : static_cast<float*>(target.data);
  const int64_t c_stride = staged ? width : g.n;
  if (g.bias.data) widen(1, columns.size, g.bias + columns.begin, 0, bias, 0);
  if (staged && g.accumulate) widen(rows.size, columns.size, input(target), g.n, c, c_stride);

  const int64_t passes = divide_up(g.k, kBlockDepth), strip_tiles = kStripRows / kTileRows * (width / kTileColumns);
  for (int64_t pass = 0; pass < passes; ++pass) {
    const Span depth = part_of({0, g.k}, pass, passes, 16);
    const RightBlock b = pack_b(g, depth, columns, packed_b);
    for (int64_t row = 0; row < rows.size; row += kStripRows) {
      const Span strip = {rows.begin + row, smaller(kStripRows, rows.size - row)};
      const Span next = {strip.begin + strip.size, smaller(kStripRows, rows.size - row - strip.size)};
      Prefetcher next_a(g.a, g.transpose_a ? g.m : g.k, g.transpose_a, next, depth, strip_tiles);
      multiply({strip.size, columns.size, depth.size, pack_a(g, strip, depth, packed_a), b, c + row * c_stride,
                c_stride, g.accumulate || pass > 0, g.bias.data && pass == 0 ? bias : nullptr},
               [&] { next_a.step(); });
    }
  }
  if (staged) narrow(rows.size, columns.size, c, c_stride, target, g.n);
}

// How many of its rows each thread has given out.
struct alignas(64) Claims {
  int64_t rows = 0;
};
constexpr int kMostSharingThreads = 16;

// Where all of b fits the cache, any thread can take any rows. One that is done then helps the others, which pays
// when cores differ in speed. The additions are those of gemm_block, in the same order.
inline void gemm_sharing_rows(const Gemm& g, int thread, int threads, Claims* claims) {
  constexpr int64_t kRows = 2 * kTileRows;
  const int64_t width = round_up(g.n, kTileColumns), passes = divide_up(g.k, kBlockDepth);
  float *bias = scratch(Scratch::kThread, (g.k + 1) * width), *packed = bias + width;
  if (g.bias.data) widen(1, g.n, g.bias, 0, bias, 0);
  for (int64_t pass = 0; pass < passes; ++pass) {
    const Span depth = part_of({0, g.k}, pass, passes, 16);
    pack_b(g, depth, {0, g.n}, packed + depth.begin * width);
  }
  for (int turn = 0; turn < threads; ++turn) {
    const int owner = (thread + turn) % threads;
    const Span rows = part_of({0, g.m}, owner, threads, kTileRows);
    for (int64_t at; (at = __atomic_fetch_add(&claims[owner].rows, kRows, __ATOMIC_RELAXED)) < rows.size;) {
      const int64_t row = rows.begin + at;
      for (int64_t pass = 0; pass < passes; ++pass) {
        const Span depth = part_of({0, g.k}, pass, passes, 16);
        const LeftBlock a{static_cast<const float*>(g.a.data) + row * g.k + depth.begin, g.k, 1};
        const RightBlock b{packed + depth.begin * width, kTileColumns, depth.size * kTileColumns};
        multiply({smaller(kRows, rows.size - at), g.n, depth.size, a, b, static_cast<float*>(g.c.data) + row * g.n, g.n,
                  g.accumulate || pass > 0, g.bias.data && pass == 0 ? bias : nullptr});
      }
    }
  }
}

inline void gemm(const Gemm& g) {
  if (g.m <= kThinRows || g.k == 0) return thin_gemm(g);
  const bool plain = !g.transpose_a && g.a.type == Dtype::kFloat32 && g.c.type == Dtype::kFloat32;
  const bool b_fits = g.k * round_up(g.n, kTileColumns) * int64_t{sizeof(float)} <= level2_cache_bytes() / 2;
  Claims claims[kMostSharingThreads];
  on_team(g.m * g.n * g.k / kProductsPerElement, [&](int thread, int threads) {
    const int row_parts = choose_row_parts(g, threads);
    if (plain && b_fits && row_parts == threads && threads <= kMostSharingThreads) {
      return gemm_sharing_rows(g, thread, threads, claims);
    }
    const Span rows = part_of({0, g.m}, thread % row_parts, row_parts, kTileRows);
    const Span columns = part_of({0, g.n}, thread / row_parts, threads / row_parts, kLanes);
    if (rows.size == 0) return;
    const int64_t row_blocks = g.c.type == Dtype::kFloat32 ? 1 : divide_up(rows.size, kStagedRows);
    const int64_t column_blocks = divide_up(columns.size, block_width(g.k));
    for (int64_t j = 0; j < column_blocks; ++j) {
      for (int64_t i = 0; i < row_blocks; ++i) {
        gemm_block(g, part_of(rows, i, row_blocks, kTileRows), part_of(columns, j, column_blocks, kTileColumns));
      }
    }
  });
}

}  // namespace
}  // namespace gpt_static
