// Streams are queues that the issuing thread works off, in the most awkward order that their waits allow.
//
// With SIMULATED_ORDER=late, the compute stream runs its work at once and the others only when something needs it. With
// `early` it is the other way round. Either way, work that a peer is blocked on counts as needed.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <mutex>

#include "memory.h"

namespace simulated {

struct Stream;

// The moment at which a stream has finished so many tasks.
struct Event {
  Stream* stream = nullptr;
  size_t tasks = 0;
};

struct Task {
  std::function<bool()> attempt;       // False while it waits for a peer.
  std::function<bool()> is_awaited{};  // Whether a peer waits for it.
  Event after{};
};

struct Stream {
  bool is_eager;
  size_t finished = 0;
  std::deque<Task> queue{};

  Event end() { return {this, finished + queue.size()}; }
};

class Scheduler {
 public:
  static Scheduler& instance() {
    static Scheduler* const scheduler = new Scheduler;
    return *scheduler;
  }

  Stream* create() {
    const std::lock_guard lock(mutex_);
    return &streams_.emplace_back(Stream{order() == "early"});
  }

  void compute_on(Stream* stream) { stream->is_eager = order() == "late"; }

  void issue(Stream* stream, Task task) {
    const std::lock_guard lock(mutex_);
    stream->queue.push_back(std::move(task));
    if (stream->is_eager) finish(stream->end());
  }

  void launch(Stream* stream, std::function<void()> work) {
    issue(stream, {[work = std::move(work)] { return work(), true; }});
  }

  void finish(Event event) {
    const std::lock_guard lock(mutex_);
    for (useconds_t pause = 50; !advance(event); pause = std::min(2 * pause, useconds_t{3000})) {
      serve_peers();
      usleep(pause);
    }
  }

  void finish_all() {
    for (Stream& stream : streams_) finish(stream.end());
  }

 private:
  static std::string order() {
    const std::string order = setting("SIMULATED_ORDER", "late");
    if (order != "early" && order != "late") fail("SIMULATED_ORDER must be early or late");
    return order;
  }

  // Whether the event has happened, after running all that it needs and that does not wait for a peer.
  bool advance(Event event) {
    for (Stream* stream = event.stream; stream && stream->finished < event.tasks; ++stream->finished) {
      Task& task = stream->queue.front();
      if (!advance(task.after) || !task.attempt()) return false;
      stream->queue.pop_front();
    }
    return true;
  }

  void serve_peers() {
    for (Stream& stream : streams_) {
      const auto awaited = std::find_if(stream.queue.begin(), stream.queue.end(),
                                        [](const Task& task) { return task.is_awaited && task.is_awaited(); });
      if (awaited != stream.queue.end()) advance({&stream, stream.finished + (awaited - stream.queue.begin()) + 1});
    }
  }

  std::recursive_mutex mutex_;
  std::deque<Stream> streams_;
};

inline Scheduler& scheduler() { return Scheduler::instance(); }

}  // namespace simulated
