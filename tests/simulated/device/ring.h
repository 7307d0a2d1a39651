// A communicator: a sparse file that its ranks map. Every call ends only when all ranks have made it, sends included.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>

#include <atomic>
#include <memory>
#include <vector>

#include "streams.h"

namespace simulated {

class Ring {
 public:
  // What each rank brought.
  using Parts = std::vector<const char*>;

  static std::string create_file() {
    std::string path = setting("TMPDIR", "/tmp") + "/ring-XXXXXX";
    const int file = mkstemp(path.data());
    if (file < 0) fail("cannot create " + path);
    close(file);
    return path;
  }

  Ring(const char* path, int rank, int size) : rank(rank), size(size) {
    const size_t bytes = size * sizeof(Desk);
    const int file = open(path, O_RDWR);
    if (file < 0 || ftruncate(file, bytes)) fail(std::string("cannot open ") + path);
    desks_ = static_cast<Desk*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    if (desks_ == MAP_FAILED) fail(std::string("cannot map ") + path);
    close(file);
    if (++desks_[0].joined == size) unlink(path);
  }

  // `bring` writes this rank's `bytes`, and `take` reads everyone's. All ranks must give the same `call`.
  void exchange(Stream* stream, std::string call, size_t bytes, std::function<void(char*)> bring,
                std::function<void(const Parts&)> take) {
    call += " of " + std::to_string(bytes) + " bytes";
    if (bytes > sizeof(Message::data)) fail(call + " is too large");
    if (stream_ && stream_ != stream) fail(call + " is on another stream than its ring's earlier calls");
    stream_ = stream;
    const uint64_t number = ++issued_;
    const auto attempt = [=] {
      if (desks_[rank].posted < number) {
        Message& own = desks_[rank].messages[number % 2];
        std::snprintf(own.call, sizeof own.call, "%s", call.c_str());
        bring(own.data);
        desks_[rank].posted = number;
      }
      if (arrivals(number) < size) return false;
      Parts parts;
      for (int peer = 0; peer < size; ++peer) {
        const Message& message = desks_[peer].messages[number % 2];
        if (call != message.call) fail(call + " met a peer's " + message.call);
        parts.push_back(message.data);
      }
      take(parts);
      return true;
    };
    scheduler().issue(stream, {attempt, [=] { return arrivals(number) > 0; }});
  }

  const int rank, size;

 private:
  struct Message {
    char call[128];
    char data[64 << 20];
  };

  // Two messages are enough: a rank is at most one call ahead of another.
  struct Desk {
    std::atomic<uint64_t> posted;
    std::atomic<int> joined;
    alignas(64) Message messages[2];
  };

  int arrivals(uint64_t number) const {
    return std::count_if(desks_, desks_ + size, [=](const Desk& desk) { return desk.posted >= number; });
  }

  Desk* desks_;
  Stream* stream_ = nullptr;
  uint64_t issued_ = 0;
};

}  // namespace simulated
