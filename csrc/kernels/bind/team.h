// Loops over threads, for the bindings. A kernel that a body calls stays on that body's thread.
#pragma once

#include "../runtime.h"

namespace gpt_static {

// From this many elements on, the maths wakes the team too.
constexpr int64_t kTeamElements = 16384;

// body(thread, threads) on each thread.
template <class Body>
void for_threads(bool parallel, const Body& body) {
  const TeamFunction call = [](const void* context, int thread, int threads) {
    (*static_cast<const Body*>(context))(thread, threads);
  };
  run_team(parallel, call, &body);
}

// body(row) for each row. `elements` measures the whole job.
template <class Body>
void for_rows(int64_t rows, int64_t elements, const Body& body) {
  for_threads(rows > 1 && elements >= kTeamElements, [&](int thread, int threads) {
    for (int64_t row = rows * thread / threads; row < rows * (thread + 1) / threads; ++row) body(row);
  });
}

}  // namespace gpt_static
