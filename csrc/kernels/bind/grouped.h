// Work on runs of rows, each of which has matrices of its own.
//
// One run's product is too small to share well: its threads would pack the same matrix, and wait for the slowest after
// a millisecond. So all runs are cut into blocks, and each thread takes the next one that is free. The cut depends on
// the number of threads, but no sum is ever cut, so the results do not.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "../runtime.h"
#include "tensors.h"

namespace gpt_static {

// Run i is the rows from bounds[i] up to bounds[i + 1].
using Bounds = std::vector<int64_t>;

inline Bounds bounds_of(const DenseTensor& lengths, int64_t rows) {
  Bounds bounds{0};
  const int64_t* length = lengths.data<int64_t>();
  for (const int64_t* end = length + lengths.numel(); length < end; ++length) {
    require(*length >= 0 && *length <= rows - bounds.back(), "the runs' lengths must add up to the rows");
    bounds.push_back(bounds.back() + *length);
  }
  require(bounds.back() == rows, "the runs' lengths must add up to the rows");
  return bounds;
}

struct Block {
  int64_t run, row, rows, column, columns;
};

// The longest runs come first, so that the threads end together.
inline std::vector<Block> blocks_of(const Bounds& bounds, int64_t columns, int threads) {
  constexpr int64_t kMostRows = 512, kMostColumns = 384, kColumnUnit = 64, kBlocksAThread = 12;
  const auto divide_up = [](int64_t a, int64_t b) { return (a + b - 1) / b; };
  std::vector<Block> strips;
  for (int64_t run = 0; run + 1 < static_cast<int64_t>(bounds.size()); ++run) {
    const int64_t length = bounds[run + 1] - bounds[run], parts = divide_up(length, kMostRows);
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t first = length * part / parts;
      strips.push_back({run, bounds[run] + first, length * (part + 1) / parts - first});
    }
  }
  if (strips.empty()) return strips;
  std::stable_sort(strips.begin(), strips.end(), [](const Block& a, const Block& b) { return a.rows > b.rows; });
  const int64_t units = divide_up(columns, kColumnUnit), wanted = divide_up(kBlocksAThread * threads, strips.size());
  const int64_t parts = std::min(units, std::max(divide_up(columns, kMostColumns), threads > 1 ? wanted : 1));
  std::vector<Block> blocks;
  for (Block block : strips) {
    for (int64_t part = 0; part < parts; ++part) {
      block.column = units * part / parts * kColumnUnit;
      block.columns = std::min(columns, units * (part + 1) / parts * kColumnUnit) - block.column;
      blocks.push_back(block);
    }
  }
  return blocks;
}

// body(block) for blocks that cover [bounds.back(), columns]. The kernels that it calls stay on its thread.
template <class Body>
void for_blocks(const Bounds& bounds, int64_t columns, const Body& body) {
  const std::vector<Block> blocks = blocks_of(bounds, columns, team_size());
  std::atomic<size_t> taken{0};
  const auto work = [&] {
    for (size_t next; (next = taken.fetch_add(1, std::memory_order_relaxed)) < blocks.size();) body(blocks[next]);
  };
  run_team(
      true, [](const void* context, int, int) { (*static_cast<decltype(&work)>(context))(); }, &work);
}

}  // namespace gpt_static
