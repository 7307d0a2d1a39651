// What all custom ops use. They share the translation unit of fused.cc, as Paddle's headers compile slowly.
#pragma once

#include <vector>

#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
#include "tensors.h"

namespace gpt_static::fused {
namespace {

using paddle::Tensor;
using Tensors = std::vector<Tensor>;
using Shape = std::vector<int64_t>;
using Shapes = std::vector<Shape>;
using Types = std::vector<DataType>;

DenseTensor& dense(const Tensor& tensor) { return *static_cast<DenseTensor*>(tensor.impl().get()); }

Tensor empty(const Shape& shape, DataType type) { return paddle::experimental::empty(shape, type, phi::CPUPlace()); }

// For an op whose one new output has the shape and type of its first input.
Shapes first_shape(const Shapes& inputs, const std::vector<Shapes>&, const std::vector<paddle::any>&) {
  return {inputs[0]};
}
Types first_type(const Types& inputs, const std::vector<Types>&, const std::vector<paddle::any>&) {
  return {inputs[0]};
}

}  // namespace
}  // namespace gpt_static::fused

using namespace gpt_static::fused;
