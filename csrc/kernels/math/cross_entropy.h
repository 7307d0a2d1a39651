// Softmax cross-entropy with hard labels. The output of each kernel may overwrite its input.
#pragma once

#include "access.h"

namespace gpt_static {
namespace {

// Writes the softmax of one row, and returns the loss that `label` would have.
inline float softmax_row(int64_t classes, const float* logits, int64_t label, float* softmax) {
  Vec peaks = splat(-kInfinity);
  for_vectors(0, classes, [&](int64_t j, int lanes) {
    peaks = larger(peaks, keep_first(load(logits + j, lanes), lanes, -kInfinity));
  });
  const float peak = max_lanes(peaks), margin = peak - logits[label];
  // Short runs keep small terms from vanishing beside a large one.
  constexpr int64_t kRun = 32 * kLanes;
  double total = 0;
  for (int64_t begin = 0; begin < classes; begin += kRun) {
    Vec sums{};
    for_vectors(begin, smaller(classes, begin + kRun), [&](int64_t j, int lanes) {
      const Vec weights = keep_first(exponential(load(logits + j, lanes) - peak), lanes);
      sums += weights;
      store(softmax + j, weights, lanes);
    });
    total += sum_lanes(sums);
  }
  const float gain = 1 / total;
  for_vectors(0, classes, [&](int64_t j, int lanes) { store(softmax + j, load(softmax + j, lanes) * gain, lanes); });
  return margin + __builtin_log(total);
}

inline void cross_entropy(const Labels& labels, const float* logits, float* softmax, float* loss) {
  const int64_t classes = labels.classes;
  parallel_for(labels.rows, labels.rows * classes, [&](int64_t row) {
    const bool ignored = labels.ids[row] == labels.ignored;
    const float value =
        softmax_row(classes, logits + row * classes, ignored ? 0 : labels.ids[row], softmax + row * classes);
    loss[row] = ignored ? 0 : value;
  });
}

inline void cross_entropy_grad(const Labels& labels, const float* softmax, const float* dloss, float* dlogits) {
  const int64_t classes = labels.classes;
  parallel_for(labels.rows, labels.rows * classes, [&](int64_t row) {
    const float* from = softmax + row * classes;
    float* to = dlogits + row * classes;
    const int64_t label = labels.ids[row];
    if (label == labels.ignored) return clear(to, classes);
    const float weight = dloss[row], at_label = (from[label] - 1) * weight;
    for_vectors(0, classes, [=](int64_t j, int lanes) { store(to + j, load(from + j, lanes) * weight, lanes); });
    to[label] = at_label;
  });
}

}  // namespace
}  // namespace gpt_static
