// Kernels of the stock collective ops. Paddle gives each its communicator and its stream, as it does on a GPU.
#pragma once

#include <cmath>

#include "launch.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "paddle/phi/core/distributed/xccl_comm_context.h"
#include "ring.h"

// send_v2 and recv_v2 are called through these two classes, whose headers are not in the wheel.
namespace paddle::framework {

class Variable {
 public:
  template <class T>
  T* GetMutable();
};

class ExecutionContext : public phi::KernelContext {
 public:
  virtual ~ExecutionContext();
  Variable* InputVar(const std::string& name) const;
  Variable* OutputVar(const std::string& name) const;
  template <class T>
  const T& Attr(const std::string& name) const;
  const int& GetAttr(const std::string& name) const;  // A variant, whose value comes first.
};

}  // namespace paddle::framework

namespace simulated {

inline Ring& ring_of(phi::distributed::CommContext* context) {
  if (!context) fail("a collective is on a ring that was never opened");
  return *reinterpret_cast<Ring*>(static_cast<phi::distributed::XCCLCommContext*>(context)->GetXcclComm());
}

// Calls `work` with a zero of the tensor's type.
template <class Work>
void with_type(DataType type, Work work) {
  if (type == DataType::FLOAT32) return work(0.0f);
  if (type == DataType::BFLOAT16) return work(phi::dtype::bfloat16(0));
  if (type == DataType::FLOAT16) return work(phi::dtype::float16(0));
  fail("a collective cannot compute in " + phi::DataTypeToString(type));
}

class Collective {
 public:
  explicit Collective(phi::KernelContext* call) : call_(*call), device_(call->GetDeviceContext<phi::DeviceContext>()) {}

  void all_reduce() {
    if (call_.AttrAt<int>(0) != 0) fail("all_reduce can only sum");
    sum("all_reduce", input(0).numel(), 0);
  }

  void reduce_scatter() {
    const int64_t count = input(0).numel() / ring().size;
    sum("reduce_scatter", count, ring().rank * count);
  }

  void all_gather() {
    const size_t bytes = bytes_of(input(0));
    exchange("all_gather", [bytes, out = output(0)](const Ring::Parts& parts) {
      for (size_t rank = 0; rank < parts.size(); ++rank) std::memcpy(out + rank * bytes, parts[rank], bytes);
    });
  }

  void all_to_all() {
    const size_t bytes = bytes_of(input(0)) / ring().size, first = ring().rank * bytes;
    exchange("all_to_all", [bytes, first, out = output(0)](const Ring::Parts& parts) {
      for (size_t rank = 0; rank < parts.size(); ++rank) std::memcpy(out + rank * bytes, parts[rank] + first, bytes);
    });
  }

  void identity() {
    const char* in = behind(input(0).data());
    scheduler().launch(stream_of(device_),
                       [in, out = output(0), bytes = bytes_of(input(0))] { std::memmove(out, in, bytes); });
  }

  // Each rank has some columns of the logits. It gets those of the softmax, and the whole loss.
  void cross_entropy() {
    const auto [rows, columns] = logits_shape();
    const auto* labels = reinterpret_cast<const int64_t*>(behind(input(1).data()));
    float *softmax = reinterpret_cast<float*>(output(0)), *loss = reinterpret_cast<float*>(output(1));
    const int64_t ignored = call_.AttrAt<int64_t>(0), first = call_.AttrAt<int>(1) * columns;
    exchange("cross_entropy", [=, rows = rows, columns = columns](const Ring::Parts& parts) {
      const int64_t width = columns * parts.size();
      for (int64_t row = 0; row < rows; ++row) {
        const auto logit = [&](int64_t at) {
          return reinterpret_cast<const float*>(parts[at / columns])[row * columns + at % columns];
        };
        double largest = -INFINITY, sum = 0;
        for (int64_t at = 0; at < width; ++at) largest = std::fmax(largest, logit(at));
        for (int64_t at = 0; at < width; ++at) sum += std::exp(logit(at) - largest);
        for (int64_t at = 0; at < columns; ++at)
          softmax[row * columns + at] = std::exp(logit(first + at) - largest) / sum;
        loss[row] = labels[row] == ignored ? 0 : std::log(sum) + largest - logit(labels[row]);
      }
    });
  }

  void cross_entropy_grad() {
    const auto [rows, columns] = logits_shape();
    const auto* softmax = reinterpret_cast<const float*>(behind(input(0).data()));
    const auto* labels = reinterpret_cast<const int64_t*>(behind(input(1).data()));
    const auto* weights = reinterpret_cast<const float*>(behind(input(2).data()));
    float* grad = reinterpret_cast<float*>(output(0));
    const int64_t ignored = call_.AttrAt<int64_t>(0), first = call_.AttrAt<int>(1) * columns;
    scheduler().launch(stream_of(device_), [=, rows = rows, columns = columns] {
      for (int64_t at = 0; at < rows * columns; ++at) {
        const int64_t label = labels[at / columns];
        grad[at] = label == ignored ? 0 : (softmax[at] - (label == first + at % columns)) * weights[at / columns];
      }
    });
  }

 private:
  const DenseTensor& input(size_t slot) const { return call_.InputAt<DenseTensor>(slot); }

  char* output(size_t slot) const {
    DenseTensor* tensor = call_.MutableOutputAt<DenseTensor>(slot);
    return behind(device_.Alloc(tensor, tensor->dtype()));
  }

  Ring& ring() const { return ring_of(device_.GetCommContext()); }

  std::pair<int64_t, int64_t> logits_shape() const {
    if (input(0).dtype() != DataType::FLOAT32) fail("c_softmax_with_cross_entropy needs float32 logits");
    return {input(1).numel(), input(0).numel() / input(1).numel()};
  }

  void exchange(const std::string& name, std::function<void(const Ring::Parts&)> take) const {
    const char* in = behind(input(0).data());
    const size_t bytes = bytes_of(input(0));
    const auto bring = [=](char* message) { std::memcpy(message, in, bytes); };
    ring().exchange(stream_of(device_), name + " in " + phi::DataTypeToString(input(0).dtype()), bytes, bring, take);
  }

  // In the tensor's own type, as NCCL does.
  void sum(const char* name, int64_t count, int64_t first) const {
    with_type(input(0).dtype(), [&](auto zero) {
      using T = decltype(zero);
      exchange(name, [=, out = reinterpret_cast<T*>(output(0))](const Ring::Parts& parts) {
        std::fill_n(out, count, zero);
        for (const char* part : parts)
          for (int64_t at = 0; at < count; ++at) out[at] = out[at] + reinterpret_cast<const T*>(part)[first + at];
      });
    });
  }

  phi::KernelContext& call_;
  const phi::DeviceContext& device_;
};

// send_v2 or recv_v2, on a ring of two.
inline void transfer(phi::KernelContext* context, phi::DeviceContext& device, bool sending) {
  const auto& call = static_cast<const paddle::framework::ExecutionContext&>(*context);
  const std::string id = std::to_string(call.GetAttr("ring_id"));
  const auto& rings = phi::distributed::CommContextManager::GetInstance();
  Ring& ring = ring_of(rings.Has(id) ? rings.Get(id) : nullptr);
  if (ring.size != 2 || call.GetAttr("peer") != 1 - ring.rank || !call.Attr<bool>("use_calc_stream"))
    fail("a transfer must go to the other rank of two, on the current stream");
  DenseTensor* tensor = (sending ? call.InputVar("X") : call.OutputVar("Out"))->GetMutable<DenseTensor>();
  char* const address = behind(sending ? tensor->data() : device.Alloc(tensor, tensor->dtype()));
  const size_t bytes = bytes_of(*tensor);
  const int sender = sending ? ring.rank : 1 - ring.rank;
  ring.exchange(
      stream_of(device), "a transfer from " + std::to_string(sender) + " in " + phi::DataTypeToString(tensor->dtype()),
      bytes,
      [=](char* message) {
        if (sending) std::memcpy(message, address, bytes);
      },
      [=](const Ring::Parts& parts) {
        if (!sending) std::memcpy(address, parts[sender], bytes);
      });
}

}  // namespace simulated
