// The precisions that a GPU has and the CPU lacks, 16 bits and TF32: the fp32 kernel, between conversions.
#pragma once

#include "collectives.h"

namespace simulated {

inline DenseTensor converted(const DenseTensor& from, DataType type) {
  DenseTensor to;
  to.Resize(from.dims());
  to.set_type(type);
  if (!from.initialized()) return to;
  void* values = host_context()->Alloc(&to, type);
  with_type(from.dtype(), [&](auto source) {
    with_type(type, [&](auto target) {
      for (int64_t at = 0; at < from.numel(); ++at)
        static_cast<decltype(target)*>(values)[at] =
            decltype(target)(static_cast<float>(static_cast<const decltype(source)*>(from.data())[at]));
    });
  });
  return to;
}

inline void run_widened(const phi::Kernel& wide, DataType narrow, phi::KernelContext call) {
  std::deque<DenseTensor> inputs;
  for (size_t at = 0; at < call.InputsSize(); ++at) {
    const auto* tensor = static_cast<const DenseTensor*>(call.MutableInputAt(at));
    if (tensor && tensor->dtype() == narrow)
      call.UpdataInput(at, &inputs.emplace_back(converted(*tensor, DataType::FLOAT32)));
  }
  std::vector<DenseTensor*> outputs;
  for (size_t at = 0; at < call.OutputsSize(); ++at) {
    auto* tensor = call.MutableOutputAt<DenseTensor>(at);
    if (!tensor || tensor->dtype() != narrow) continue;
    tensor->clear();
    tensor->set_type(DataType::FLOAT32);
    outputs.push_back(tensor);
  }
  wide(&call);
  for (DenseTensor* tensor : outputs) *tensor = converted(*tensor, narrow);
}

inline phi::KernelKey key_of(DataType type) { return {phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, type}; }

inline void add_16_bit_kernels() {
  for (const std::string name : {"matmul", "multiply", "scale", "softmax", "transpose", "slice", "split", "concat"}) {
    for (const std::string& each : {name, name + "_grad"}) {
      auto& kernels = phi::KernelFactory::Instance().kernels();
      if (!kernels.count(each)) continue;
      const phi::Kernel wide = kernels[each].at(key_of(DataType::FLOAT32));
      for (const DataType type : {DataType::BFLOAT16, DataType::FLOAT16}) {
        if (name != "matmul" && kernels[each].count(key_of(type))) continue;  // The CPU's takes two matrices only.
        phi::Kernel kernel([=](phi::KernelContext* call) { run_widened(wide, type, *call); },
                           reinterpret_cast<void*>(refuse_eager_call));
        *kernel.mutable_args_def() = wide.args_def();
        for (auto* arguments : {&kernel.mutable_args_def()->input_defs(), &kernel.mutable_args_def()->output_defs()})
          for (phi::TensorArgDef& argument : *arguments)
            if (argument.dtype == DataType::FLOAT32) argument.SetDataType(type);
        kernels[each][key_of(type)] = kernel;
      }
    }
  }
}

// As on compute capability 8.0 and up, the factors of an fp32 product keep ten bits of their mantissas.
inline void round_products_to_tf32() {
  const std::map<std::string, std::vector<size_t>> factors_of = {{"matmul", {0, 1}},
                                                                 {"matmul_grad", {0, 1, 2}},
                                                                 {"linear_v2", {0, 1}},
                                                                 {"addmm", {1, 2}},
                                                                 {"fused_linear_param_grad_add", {0, 1}}};
  for (const auto& [name, slots] : factors_of) {
    phi::Kernel& registered = phi::KernelFactory::Instance().kernels()[name].at(key_of(DataType::FLOAT32));
    const auto rounding = [exact = registered, slots = slots](phi::KernelContext* call) {
      std::deque<DenseTensor> factors;
      for (const size_t at : slots) {
        DenseTensor& factor = factors.emplace_back(converted(call->InputAt<DenseTensor>(at), DataType::FLOAT32));
        auto* bits = static_cast<uint32_t*>(factor.data());
        std::transform(bits, bits + factor.numel(), bits, [](uint32_t each) { return (each + 0x1000) & ~0x1FFFu; });
        call->UpdataInput(at, &factor);
      }
      exact(call);
    };
    phi::Kernel kernel(rounding, reinterpret_cast<void*>(refuse_eager_call));
    *kernel.mutable_args_def() = registered.args_def();
    registered = kernel;
  }
}

}  // namespace simulated
