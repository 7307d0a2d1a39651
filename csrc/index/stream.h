// An epoch is a stream: its documents laid end to end, in a given order. Samples are windows on it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <utility>
#include <vector>

namespace gpt_static {

class Stream {
 public:
  // Document d is ids[bounds[d] : bounds[d + 1]]. `order` lists documents, and may repeat or omit some.
  Stream(const int64_t* bounds, int64_t documents, const int64_t* order, int64_t count)
      : sources_(count), starts_(count + 1) {
    for (int64_t place = 0; place < count; ++place) {
      const int64_t document = order[place];
      if (document < 0 || document >= documents) throw std::out_of_range("no such document");
      const int64_t begin = bounds[document], end = bounds[document + 1];
      if (begin < 0 || end < begin) throw std::invalid_argument("bounds must not be negative or fall");
      sources_[place] = begin;
      if (__builtin_add_overflow(starts_[place], end - begin, &starts_[place + 1])) {
        throw std::overflow_error("the stream is too long");
      }
      ids_needed_ = std::max(ids_needed_, end);
    }
  }

  int64_t tokens() const { return starts_.back(); }

  // The place in `order` of the document that holds a token of the stream, and the token's offset in it.
  std::pair<int64_t, int64_t> Locate(int64_t position) const {
    if (position < 0 || position >= tokens()) throw std::out_of_range("position outside the stream");
    const int64_t place = std::upper_bound(starts_.begin(), starts_.end(), position) - starts_.begin() - 1;
    return {place, position - starts_[place]};
  }

  // Copies `length` tokens from `position` on. `ids` is bytes, because a mapped file need not be aligned.
  template <typename Id>
  void Read(const char* ids, int64_t id_count, int64_t position, int64_t length, int64_t* out) const {
    if (id_count < ids_needed_) throw std::out_of_range("documents reach past the ids");
    auto [place, offset] = Locate(position);
    if (length > tokens() - position) throw std::out_of_range("window reaches past the stream");
    for (; length > 0; ++place, offset = 0) {
      const int64_t taken = std::min(length, starts_[place + 1] - starts_[place] - offset);
      const char* source = ids + (sources_[place] + offset) * sizeof(Id);
      for (int64_t i = 0; i < taken; ++i) {
        Id id;
        std::memcpy(&id, source + i * sizeof(Id), sizeof(Id));
        *out++ = static_cast<int64_t>(id);
      }
      length -= taken;
    }
  }

 private:
  std::vector<int64_t> sources_;  // Where each document begins in the ids,
  std::vector<int64_t> starts_;   // and where in the stream.
  int64_t ids_needed_ = 0;
};

}  // namespace gpt_static
