// Chooses the instruction set. This file is compiled for the baseline CPU.
#include <cstring>

#include "kernels.h"

namespace gpt_static {

extern const Kernels kPortableKernels, kAvx2Kernels, kAvx512Kernels;

namespace {

const Kernels* selected = &kPortableKernels;

// Null if the name is unknown, or if this CPU cannot run that code.
const Kernels* find_kernels(const char* name) {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  if (avx512 && std::strcmp(name, "avx512") == 0) return &kAvx512Kernels;
  if (avx2 && std::strcmp(name, "avx2") == 0) return &kAvx2Kernels;
#endif
  return std::strcmp(name, "portable") == 0 ? &kPortableKernels : nullptr;
}

}  // namespace

const Kernels& kernels() { return *selected; }

#pragma GCC visibility push(default)
extern "C" bool gpt_static_supports(const char* name) { return find_kernels(name) != nullptr; }

extern "C" void gpt_static_select(const char* name) {
  if (const Kernels* found = find_kernels(name)) selected = found;
}
#pragma GCC visibility pop

}  // namespace gpt_static
