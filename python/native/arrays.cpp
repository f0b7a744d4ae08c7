// Binds the array types: DType, View (inputs) and Array (results).
#include <algorithm>
#include <array>

#include "torch_allocator.hpp"

namespace tokenferry::python {
namespace {

using Code = nb::dlpack::dtype_code;

// NumPy has no bfloat16, so it receives the bits as uint16. fp8 is exported as uint8 to every framework.
nb::dlpack::dtype get_dlpack_dtype(DType dtype, Code bfloat16) {
  const std::array codes{bfloat16,   Code::Float, Code::Float, Code::Int, Code::Int,
                         Code::Bool, Code::Int,   Code::UInt,  Code::UInt};
  return {static_cast<uint8_t>(codes.at(static_cast<size_t>(dtype))),
          static_cast<uint8_t>(8 * element_bytes(dtype)), 1};
}

template <class Framework>
nb::ndarray<Framework> export_array(nb::pointer_and_handle<Array> self, Code bfloat16) {
  const Array& array = *self.p;
  const std::array shape{static_cast<size_t>(array.rows()), static_cast<size_t>(array.columns())};
  return {array.data(),
          static_cast<size_t>(array.dimensions()),
          shape.data(),
          self.h,
          nullptr,
          get_dlpack_dtype(array.dtype(), bfloat16),
          array.device().is_cuda() ? nb::device::cuda::value : nb::device::cpu::value,
          std::max(array.device().index, 0)};
}

using Matrix = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig>;

Input make_input(const Matrix& matrix, DType dtype) {
  return {nb::ndarray<nb::ro>(matrix), {matrix.data(), dtype, matrix.shape_ptr()[0], matrix.shape_ptr()[1]}};
}

// Fast path for tensors that need no conversion. It takes a third of the time of the Python path.
class TensorReader {
 public:
  TensorReader(nb::object tensor_type, nb::object to_dlpack, nb::object forward_ad)
      : tensor_type_(std::move(tensor_type)),
        to_dlpack_(std::move(to_dlpack)),
        forward_ad_(std::move(forward_ad)) {}

  // Returns nullopt if `tensor` needs conversion or is invalid; the Python path then handles it.
  std::optional<Input> read(nb::handle tensor, std::optional<int> gpu) const try {
    Matrix matrix;
    // A subclass may have no memory of its own, and in forward-mode AD a tensor may have a tangent.
    if (!tensor.type().is(tensor_type_) || nb::cast<int>(forward_ad_.attr(current_level_)) >= 0) return {};
    if (!tensor.attr(requires_grad_).is(Py_False) || !tensor.attr(is_neg_)().is(Py_False) ||
        !nb::try_cast(to_dlpack_(tensor), matrix, false) || matrix.data() == nullptr)
      return {};
    if (matrix.device_type() != (gpu ? nb::device::cuda::value : nb::device::cpu::value) ||
        (gpu && matrix.device_id() != *gpu))
      return {};
    for (const DType dtype : {DType::bfloat16, DType::float32, DType::int64, DType::int32, DType::float16}) {
      if (matrix.dtype() == get_dlpack_dtype(dtype, Code::Bfloat)) return make_input(matrix, dtype);
    }
    return {};
  } catch (const nb::python_error&) {
    return {};
  }

 private:
  nb::object tensor_type_;
  nb::object to_dlpack_;
  nb::object forward_ad_;
  nb::object current_level_ = nb::steal(PyUnicode_InternFromString("_current_level"));
  nb::object requires_grad_ = nb::steal(PyUnicode_InternFromString("requires_grad"));
  nb::object is_neg_ = nb::steal(PyUnicode_InternFromString("is_neg"));
};

}  // namespace

void bind_arrays(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("bfloat16", DType::bfloat16)
      .value("float16", DType::float16)
      .value("float32", DType::float32)
      .value("int32", DType::int32)
      .value("int64", DType::int64)
      .value("bool", DType::boolean)
      .value("int8", DType::int8)
      .value("uint8", DType::uint8)
      .value("float8_e4m3fn", DType::float8_e4m3fn);

  nb::class_<Input>(module, "View", "A contiguous input matrix, from DLPack or the buffer protocol.")
      .def(
          "__init__",
          [](Input* self, const Matrix& matrix, DType dtype) {
            if (static_cast<int64_t>(matrix.itemsize()) != element_bytes(dtype))
              throw nb::type_error("the matrix's itemsize does not match dtype");
            new (self) Input(make_input(matrix, dtype));
          },
          nb::arg("matrix").noconvert(), nb::arg("dtype"),
          nb::sig("def __init__(self, matrix: object, dtype: DType) -> None"));

  nb::class_<TensorReader>(module, "TensorReader")
      .def(nb::init<nb::object, nb::object, nb::object>())
      .def("read", &TensorReader::read, nb::arg("tensor"), nb::arg("gpu").none());

  nb::class_<Array>(module, "Array", "A result array. Its exports share its memory and keep it alive.")
      .def_prop_ro("dtype", &Array::dtype)
      .def_prop_ro(
          "tensor",
          [](const Array& self) {
            const nb::handle tensor = find_tensor(self.memory());
            return tensor ? nb::borrow(tensor) : nb::none();
          },
          nb::sig("def tensor(self) -> typing.Any"), "The torch tensor that owns the memory, or None.")
      .def(
          "to_numpy",
          [](nb::pointer_and_handle<Array> self) { return export_array<nb::numpy>(self, Code::UInt); },
          nb::sig("def to_numpy(self) -> typing.Any"))
      .def(
          "to_dlpack",
          [](nb::pointer_and_handle<Array> self) {
            return export_array<nb::no_framework>(self, Code::Bfloat);
          },
          nb::sig("def to_dlpack(self) -> typing.Any"));
}

}  // namespace tokenferry::python
