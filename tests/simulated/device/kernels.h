// Gives the device a kernel for each one that the CPU has.
#pragma once

#include <dlfcn.h>

#include <set>

#include "collectives.h"
#include "precisions.h"

namespace simulated {

constexpr char kDeviceType[] = "simulated";

inline phi::DeviceContext& current_context(int device) {
  return *phi::DeviceContextPool::Instance().Get(phi::CustomPlace(kDeviceType, device));
}

inline int current_device = 0;

// Our library has the arithmetic that Paddle's CPU build lacks, under the stock names.
inline void load_arithmetic() {
  void* library = dlopen(setting("SIMULATED_ARITHMETIC", "").c_str(), RTLD_NOW);
  void* replace = library ? dlsym(library, "gpt_static_replace_kernels") : nullptr;
  if (!replace) fail("SIMULATED_ARITHMETIC must name gpt-static's kernel library");
  reinterpret_cast<void (*)(const char*)>(dlsym(library, "gpt_static_select"))(
      setting("SIMULATED_INSTRUCTION_SET", "portable").c_str());
  reinterpret_cast<void (*)()>(replace)();
}

inline phi::KernelFn function_of(const std::string& name, DataType type, const phi::Kernel& on_cpu) {
  static const std::map<std::string, void (Collective::*)()> collectives = {
      {"all_reduce", &Collective::all_reduce},
      {"all_gather", &Collective::all_gather},
      {"reduce_scatter", &Collective::reduce_scatter},
      {"all_to_all", &Collective::all_to_all},
      {"c_identity", &Collective::identity},
      {"c_softmax_with_cross_entropy", &Collective::cross_entropy},
      {"c_softmax_with_cross_entropy_grad", &Collective::cross_entropy_grad},
  };
  if (const auto found = collectives.find(name); found != collectives.end())
    return [method = found->second](phi::KernelContext* call) { (Collective(call).*method)(); };
  if (name == "send_v2" || name == "recv_v2")
    return [name](phi::KernelContext* call) { transfer(call, current_context(current_device), name == "send_v2"); };
  // To register nothing would make Paddle fall back on the CPU's kernel, which a GPU build does not have.
  if (on_cpu.GetKernelRegisteredType() != phi::KernelRegisteredType::FUNCTION ||
      (name.rfind("flash", 0) == 0 && type == DataType::FLOAT32))
    return [=](phi::KernelContext*) { fail("there is no " + name + " in " + phi::DataTypeToString(type)); };
  // A queued launch may outlive its program, and so this function.
  const auto* kept = new std::pair(name, on_cpu);
  return [kept](phi::KernelContext* call) { Launch::start(kept->first, kept->second, *call); };
}

template <class Arguments>
void declare(Arguments& arguments, const std::map<size_t, Place>& places, phi::Backend own) {
  for (size_t slot = 0; slot < arguments.size(); ++slot) {
    const phi::Backend declared = place_of(places, slot).declared;
    arguments[slot].SetBackend(declared == kOwn ? own : declared);
  }
}

inline void register_kernels() {
  load_arithmetic();
  add_16_bit_kernels();
  if (setting("NVIDIA_TF32_OVERRIDE", "1") != "0") round_products_to_tf32();
  // Paddle's own, which are the same code on a GPU.
  const std::set<std::string> copies = {"memcpy", "memcpy_h2d", "memcpy_d2h", "shadow_feed", "shadow_feed_tensors"};
  const phi::Backend own = phi::TransToPhiBackend(phi::CustomPlace(kDeviceType, 0));
  for (auto& [name, registered] : phi::KernelFactory::Instance().kernels()) {
    if (copies.count(name)) continue;
    const phi::KernelKeyMap before = registered;
    for (const auto& [key, on_cpu] : before) {
      // The CPU lacks this one, and Paddle's for custom devices calls eager ops.
      const phi::Backend source =
          name == "c_softmax_with_cross_entropy_grad" ? phi::Backend::CUSTOM : phi::Backend::CPU;
      if (key.backend() != source || key.layout() != phi::DataLayout::ALL_LAYOUT) continue;
      const bool is_function = on_cpu.GetKernelRegisteredType() == phi::KernelRegisteredType::FUNCTION;
      phi::Kernel kernel(function_of(name, key.dtype(), on_cpu),
                         is_function ? reinterpret_cast<void*>(refuse_eager_call) : nullptr);
      *kernel.mutable_args_def() = on_cpu.args_def();
      declare(kernel.mutable_args_def()->input_defs(), places_of(name).inputs, own);
      declare(kernel.mutable_args_def()->output_defs(), places_of(name).outputs, own);
      registered[phi::KernelKey(own, key.layout(), key.dtype())] = kernel;
    }
  }
}

}  // namespace simulated
