// The Python face of the sample index. gpt_static/data/_index.pyi documents it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <tuple>

#include "shuffle.h"
#include "stream.h"

namespace py = pybind11;

namespace gpt_static {
namespace {

using Int64s = py::array_t<int64_t, py::array::c_style>;

Int64s Shuffled(int64_t size, uint64_t key) {
  Int64s order(size);
  int64_t* out = order.mutable_data();
  {
    py::gil_scoped_release released;
    Shuffle(out, size, key);
  }
  return order;
}

Int64s Permute(const Int64s& indices, int64_t size, uint64_t key) {
  const auto in = indices.unchecked<1>();
  Int64s permuted(in.size());
  int64_t* out = permuted.mutable_data();
  {
    py::gil_scoped_release released;
    const Permutation permutation(size, key);
    for (py::ssize_t i = 0; i < in.size(); ++i) {
      if (in(i) < 0 || in(i) >= size) throw std::out_of_range("index outside the permutation");
      out[i] = permutation(in(i));
    }
  }
  return permuted;
}

Stream BuildStream(const Int64s& bounds, const Int64s& order) {
  const int64_t documents = bounds.size() - 1, count = order.size();
  py::gil_scoped_release released;
  return Stream(bounds.data(), documents, order.data(), count);
}

Int64s Locate(const Stream& stream, const Int64s& positions) {
  const auto in = positions.unchecked<1>();
  Int64s located({in.size(), py::ssize_t{2}});
  auto out = located.mutable_unchecked<2>();
  {
    py::gil_scoped_release released;
    for (py::ssize_t i = 0; i < in.size(); ++i) std::tie(out(i, 0), out(i, 1)) = stream.Locate(in(i));
  }
  return located;
}

// Tries each type of id in turn, because letting pybind11 convert would copy the whole mapped file.
template <typename Id, typename... Others>
Int64s Gather(const Stream& stream, const py::array& ids, const Int64s& positions, py::ssize_t length) {
  if (!py::isinstance<py::array_t<Id, py::array::c_style>>(ids)) {
    if constexpr (sizeof...(Others) > 0) return Gather<Others...>(stream, ids, positions, length);
    throw py::type_error("ids must be contiguous integers in this machine's byte order");
  }
  const auto in = positions.unchecked<1>();
  const char* bytes = static_cast<const char*>(ids.data());
  const int64_t id_count = ids.size();
  Int64s windows({in.size(), length});
  int64_t* out = windows.mutable_data();
  {
    py::gil_scoped_release released;
    for (py::ssize_t i = 0; i < in.size(); ++i) stream.Read<Id>(bytes, id_count, in(i), length, out + i * length);
  }
  return windows;
}

}  // namespace

PYBIND11_MODULE(_index, module) {
  using py::literals::operator""_a;
  module.def("shuffled", &Shuffled, "size"_a, "key"_a);
  module.def("permute", &Permute, "indices"_a, "size"_a, "key"_a);
  py::class_<Stream>(module, "Stream")
      .def(py::init(&BuildStream), "bounds"_a, "order"_a)
      .def("locate", &Locate, "positions"_a)
      .def("gather", &Gather<uint16_t, int32_t, uint8_t, int8_t, int16_t, uint32_t, int64_t, uint64_t>, "ids"_a,
           "positions"_a, "length"_a);
}

}  // namespace gpt_static
