// Runs a CPU kernel as if it were a GPU's: the call checks places and reserves results, and a stream does the rest.
#pragma once

#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/common/tensor_ref.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"
#include "paddle/phi/core/tensor_utils.h"
#include "places.h"
#include "streams.h"

namespace simulated {

using phi::DataType;
using phi::DenseTensor;

inline Stream* stream_of(const phi::DeviceContext& context) {
  return static_cast<Stream*>(static_cast<const phi::CustomContext&>(context).stream());
}

inline size_t bytes_of(const DenseTensor& tensor) { return tensor.numel() * phi::SizeOf(tensor.dtype()); }

inline phi::DeviceContext* host_context() { return phi::DeviceContextPool::Instance().Get(phi::CPUPlace()); }

inline void refuse_eager_call() { fail("kernels run in static programs only"); }

// It keeps no device tensor alive, only addresses: memory that is reused too soon gives wrong values, as on a GPU.
class Launch {
 public:
  Launch(const std::string& name, const phi::Kernel& kernel, phi::KernelContext& call)
      : name_(name), kernel_(kernel), device_(call.GetDeviceContext<phi::DeviceContext>()), call_(host_context()) {
    const Places& places = places_of(name);
    for (size_t slot = 0; slot < kernel.args_def().input_defs().size(); ++slot) {
      paddle::small_vector<const phi::TensorBase*> tensors;
      for (int at = call.InputRangeAt(slot).first; at < call.InputRangeAt(slot).second; ++at)
        tensors.push_back(input(dense(call.MutableInputAt(at)), slot, place_of(places.inputs, slot).use));
      call_.EmplaceBackInputs(tensors);
    }
    for (size_t at = 0; at < call.AttrsSize(); ++at) call_.EmplaceBackAttr(attribute(call.AttrAt(at)));
    for (size_t slot = 0; slot < kernel.args_def().output_defs().size(); ++slot) {
      paddle::small_vector<phi::TensorBase*> tensors;
      for (int at = call.OutputRangeAt(slot).first; at < call.OutputRangeAt(slot).second; ++at)
        tensors.push_back(
            output(const_cast<DenseTensor*>(dense(call.MutableOutputAt(at))), place_of(places.outputs, slot)));
      call_.EmplaceBackOutputs(tensors);
    }
  }

  static void start(const std::string& name, const phi::Kernel& kernel, phi::KernelContext& call) {
    const auto launch = std::make_shared<Launch>(name, kernel, call);
    Stream* const stream = stream_of(launch->device_);
    scheduler().launch(stream, [launch] { launch->run(); });
    if (launch->for_host_.empty()) return;
    scheduler().finish(stream->end());
    for (const auto& [tensor, result] : launch->for_host_) *tensor = *result;
  }

 private:
  struct Result {
    DenseTensor* tensor;
    char* address;
    size_t bytes;
    DataType type;
  };

  const DenseTensor* dense(const phi::TensorBase* tensor) const {
    if (tensor && !DenseTensor::classof(tensor)) fail(name_ + " was given something other than a dense tensor");
    return static_cast<const DenseTensor*>(tensor);
  }

  DenseTensor* shape_of(const DenseTensor& tensor) {
    DenseTensor& empty = tensors_.emplace_back();
    *phi::DenseTensorUtils::GetMutableMeta(&empty) = tensor.meta();
    empty.set_offset(0);
    return &empty;
  }

  // Tensors at one address get one holder, by which kernels know that they work in place.
  DenseTensor* view_of(const DenseTensor& tensor) {
    char* const address = behind(tensor.data());
    auto& holder = holders_[address];
    if (!holder || holder->size() < bytes_of(tensor))
      holder = std::make_shared<phi::Allocation>(address, bytes_of(tensor), phi::CPUPlace());
    DenseTensor* view = shape_of(tensor);
    view->ResetHolder(holder);
    return view;
  }

  // The values as they are now. Reading the device's waits for its stream.
  DenseTensor* copy_of(const DenseTensor& tensor) {
    const void* values = tensor.data();
    if (is_on_device(values)) {
      scheduler().finish(stream_of(device_)->end());
      values = behind(values);
    }
    DenseTensor* copy = shape_of(tensor);
    std::memcpy(host_context()->Alloc(copy, tensor.dtype()), values, bytes_of(tensor));
    return copy;
  }

  const DenseTensor* input(const DenseTensor* tensor, size_t slot, Use use) {
    if (!tensor) return nullptr;
    if (!tensor->numel() && tensor->has_allocation()) {  // A kernel may ask for its address, as on a GPU.
      DenseTensor* empty = shape_of(*tensor);
      host_context()->Alloc(empty, tensor->dtype());
      return empty;
    }
    if (use == Use::kShape || !tensor->initialized() || !tensor->numel()) return shape_of(*tensor);
    const bool on_device = is_on_device(tensor->data());
    if (use == (on_device ? Use::kHost : Use::kDevice))
      fail("input " + std::to_string(slot) + " of " + name_ +
           " is in the wrong place: a GPU's kernel reads it on the " + (on_device ? "host" : "device"));
    return on_device ? view_of(*tensor) : copy_of(*tensor);
  }

  phi::Attribute attribute(const phi::Attribute& given) {
    if (const auto* one = paddle::get_if<phi::TensorRef>(&given)) return phi::TensorRef(copy_of(*one->Get()));
    const auto* several = paddle::get_if<std::vector<phi::TensorRef>>(&given);
    if (!several) return given;
    std::vector<phi::TensorRef> copies;
    for (const phi::TensorRef& each : *several) copies.emplace_back(copy_of(*each.Get()));
    return copies;
  }

  DenseTensor* output(DenseTensor* tensor, Place place) {
    if (!tensor) return nullptr;
    if (place.adjust) place.adjust(*tensor);
    if (place.use == Use::kHost) return for_host_.emplace_back(tensor, shape_of(*tensor)).second;
    if (place.use == Use::kEither && tensor->initialized() && !is_on_device(tensor->data())) return copy_of(*tensor);
    // Paddle infers no shape for a result that is not wanted.
    const bool is_inferred = tensor->dtype() != DataType::UNDEFINED && tensor->numel() >= 0;
    if (is_inferred) device_.Alloc(tensor, tensor->dtype());
    if (!is_inferred || !tensor->numel()) return results_.emplace_back(Result{shape_of(*tensor)}).tensor;
    return results_.emplace_back(Result{view_of(*tensor), behind(tensor->data()), bytes_of(*tensor), tensor->dtype()})
        .tensor;
  }

  void run() {
    try {
      kernel_(&call_);
    } catch (const std::exception& error) {
      fail(name_ + " failed: " + error.what());
    }
    for (const auto& [tensor, address, bytes, type] : results_) {
      if (!tensor->initialized() || !tensor->numel()) continue;
      if (bytes_of(*tensor) != bytes || tensor->dtype() != type)
        fail(name_ + " gave " + phi::DataTypeToString(tensor->dtype()) + "[" + tensor->dims().to_str() +
             "], where Paddle inferred " + std::to_string(bytes) + " bytes of " + phi::DataTypeToString(type));
      if (tensor->data() != address) std::memmove(address, tensor->data(), bytes);
    }
  }

  const std::string& name_;
  const phi::Kernel& kernel_;
  const phi::DeviceContext& device_;
  phi::KernelContext call_;
  std::deque<DenseTensor> tensors_;
  std::map<char*, std::shared_ptr<phi::Allocation>> holders_;
  std::vector<Result> results_;
  std::vector<std::pair<DenseTensor*, DenseTensor*>> for_host_;
};

}  // namespace simulated
