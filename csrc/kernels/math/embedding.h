// Table look-ups and their gradient. The caller has checked the ids.
#pragma once

#include "access.h"

namespace gpt_static {
namespace {

inline void gather_rows(int64_t count, int64_t columns, const int64_t* ids, Input table, Output rows) {
  parallel_for(count, count * columns, [=](int64_t i) {
    const Input from = table + ids[i] * columns;
    for_vectors(0, columns, [=](int64_t j, int lanes) { store(rows, i * columns + j, load(from, j, lanes), lanes); });
  });
}

// Each row of the table belongs to one thread, which adds to it in the order of the tokens.
inline void scatter_add_rows(int64_t count, int64_t columns, const int64_t* ids, Input rows, float* table) {
  on_team(count * columns, [=](int thread, int threads) {
    for (int64_t i = 0; i < count; ++i) {
      if (ids[i] % threads != thread) continue;
      float* to = table + ids[i] * columns;
      for_vectors(0, columns, [=](int64_t j, int lanes) {
        store(to + j, load(to + j, lanes) + load(rows, i * columns + j, lanes), lanes);
      });
    }
  });
}

}  // namespace
}  // namespace gpt_static
