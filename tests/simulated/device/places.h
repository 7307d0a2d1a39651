// Where Paddle's GPU kernels take their arguments. What is not listed is on the device.
#pragma once

#include <map>
#include <string>

#include "paddle/phi/common/backend.h"
#include "paddle/phi/core/dense_tensor.h"

namespace simulated {

enum class Use {
  kDevice,  // The kernel hands the pointer to the device.
  kHost,    // It reads or writes the values on the host.
  kEither,  // It looks where the tensor is.
  kShape,   // It reads no values.
};

constexpr auto kOwn = phi::Backend::CUSTOM;  // No `SetBackend`.

struct Place {
  phi::Backend declared;  // By `SetBackend` in the registration. Paddle copies an input to a backend that is named.
  Use use;
  void (*adjust)(phi::DenseTensor&) = nullptr;  // For a result that the kernel makes otherwise than Paddle infers.
};

struct Places {
  std::map<size_t, Place> inputs, outputs;
};

inline Place place_of(const std::map<size_t, Place>& places, size_t slot) {
  return places.count(slot) ? places.at(slot) : Place{kOwn, Use::kDevice};
}

inline void as_log_sum(phi::DenseTensor& tensor) {
  tensor.set_type(phi::DataType::FLOAT32);
  tensor.Resize({tensor.dims()[0], tensor.dims()[1], (tensor.dims()[2] + 127) / 128 * 128});
}

inline const Places& places_of(const std::string& kernel) {
  constexpr auto kAny = phi::Backend::ALL_BACKEND, kCpu = phi::Backend::CPU, kUnsaid = phi::Backend::UNDEFINED;
  constexpr Place either{kAny, Use::kEither}, shape{kAny, Use::kShape};
  static const Places none;
  static const std::map<std::string, Places> table = {
      // The powers of the betas, and the flag that skips the update.
      {"adamw",
       {{{6, either}, {7, either}, {9, either}}, {{4, {kUnsaid, Use::kEither}}, {5, {kUnsaid, Use::kEither}}}}},
      // Seeds.
      {"dropout", {{{1, either}}, {}}},
      {"flash_attn", {{{3, {kAny, Use::kHost}}}, {{2, {kOwn, Use::kDevice, as_log_sum}}, {3, {kOwn, Use::kHost}}}}},
      {"flash_attn_grad", {{{5, {kCpu, Use::kHost}}}, {}}},
      {"flashmask_attention",
       {{{4, {kAny, Use::kHost}}}, {{2, {kOwn, Use::kDevice, as_log_sum}}, {3, {kOwn, Use::kHost}}}}},
      {"flashmask_attention_grad", {{{6, {kCpu, Use::kHost}}}, {}}},
      {"full_like", {{{0, shape}}, {}}},
      {"shape", {{{0, shape}}, {{0, {kCpu, Use::kHost}}}}},
      {"shape64", {{{0, shape}}, {{0, {kCpu, Use::kHost}}}}},
  };
  const auto found = table.find(kernel);
  return found == table.end() ? none : found->second;
}

}  // namespace simulated
