// Collectives over one Gloo ring, on plain memory. Sums are in fp32 and in a fixed order, whatever the tensors' type.
#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "paddle/phi/core/distributed/gloo_comm_context.h"

namespace gpt_static {

class Ring {
 public:
  explicit Ring(int id)
      : context_(static_cast<phi::distributed::GlooCommContext*>(
            phi::distributed::CommContextManager::GetInstance().Get(std::to_string(id)))) {}

  int rank() const { return context_->GetRank(); }
  int size() const { return context_->GetSize(); }

  // Paddle leaves Gloo's 30 s in place, and keeps the context private. This file is built without access control.
  void set_timeout(double seconds) {
    context_->gloo_context_->setTimeout(std::chrono::milliseconds(static_cast<int64_t>(1000 * seconds)));
  }

  // Blocks until the peer receives.
  void send(const void* data, int64_t bytes, int peer) { context_->Send(view(data, bytes), peer); }

  void receive(void* data, int64_t bytes, int peer) {
    phi::DenseTensor tensor = view(data, bytes);
    context_->Recv(&tensor, peer);
  }

  // `out` may be `in`.
  void all_reduce(const float* in, float* out, int64_t count) {
    if (out != in) std::memcpy(out, in, count * sizeof(float));
    phi::DenseTensor tensor = view(out, count, phi::DataType::FLOAT32);
    context_->AllReduce(&tensor, tensor, /*sum*/ 0);
  }

  // `in` may be this rank's stretch of `out`.
  void all_gather(const void* in, void* out, int64_t bytes) {
    char* const parts = static_cast<char*>(out);
    if (parts + rank() * bytes != in) std::memcpy(parts + rank() * bytes, in, bytes);
    for_each_peer([&](int peer) { exchange(in, parts + peer * bytes, bytes, peer); });
  }

  // Each rank is sent only the stretch that it keeps. `out` may be this rank's stretch of `in`.
  void reduce_scatter(const float* in, float* out, int64_t count) {
    if (out != in + rank() * count) std::memcpy(out, in + rank() * count, count * sizeof(float));
    const std::unique_ptr<float[]> received(new float[std::min(count, kChunk)]);
    for_each_peer([&](int peer) {
      for (int64_t start = 0; start < count; start += kChunk) {
        const int64_t length = std::min(kChunk, count - start);
        exchange(in + peer * count + start, received.get(), length * sizeof(float), peer);
#pragma omp simd
        for (int64_t i = 0; i < length; ++i) out[start + i] += received[i];
      }
    });
  }

 private:
  static constexpr int64_t kChunk = 1 << 20;

  static phi::DenseTensor view(const void* data, int64_t count, phi::DataType type = phi::DataType::UINT8) {
    const auto memory =
        std::make_shared<phi::Allocation>(const_cast<void*>(data), count * phi::SizeOf(type), phi::CPUPlace());
    return phi::DenseTensor(memory, phi::DenseTensorMeta(type, common::make_ddim({count})));
  }

  // A round-robin tournament: in each round, the ranks meet in pairs.
  template <class Meet>
  void for_each_peer(Meet meet) {
    for (int round = 0; round < size(); ++round) {
      const int peer = (round - rank() + size()) % size();
      if (peer != rank()) meet(peer);
    }
  }

  void exchange(const void* outgoing, void* incoming, int64_t bytes, int peer) {
    if (rank() < peer) send(outgoing, bytes, peer);
    receive(incoming, bytes, peer);
    if (rank() > peer) send(outgoing, bytes, peer);
  }

  phi::distributed::GlooCommContext* context_;
};

}  // namespace gpt_static
