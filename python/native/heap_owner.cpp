// Implements HeapOwner, Buffer and the parsing of integer arguments.
#include "heap_owner.hpp"

#include <format>

#include "base/text.hpp"
#include "group/group_impl.hpp"
#include "tokenferry/error.hpp"

namespace tokenferry::python {

uint64_t parse_integer_bits(const char* name, nb::handle value, int64_t min_value, uint64_t max_value) {
  const nb::object number = nb::steal(PyNumber_Index(value.ptr()));
  if (!number.is_valid()) {
    PyErr_Clear();
    throw TypeError(std::format("{} is {}, but must be an integer", name, nb::repr(value).c_str()));
  }
  if (uint64_t nonnegative = 0; nb::try_cast(number, nonnegative) && nonnegative <= max_value)
    return nonnegative;
  if (int64_t negative = 0; nb::try_cast(number, negative) && min_value <= negative && negative < 0)
    return static_cast<uint64_t>(negative);
  throw std::invalid_argument(std::format("{} is {}, but must be between {} and {}", name,
                                          nb::repr(number).c_str(), min_value, max_value));
}

Buffer::Buffer(nb::handle array, bool writable) : array_(nb::borrow(array)) {
  if (PyCapsule_CheckExact(array.ptr())) {
    tensor_ = nb::cast<nb::ndarray<>>(array);
    bytes_ = {static_cast<std::byte*>(tensor_.data()), tensor_.nbytes()};
    return;
  }
  // Without PyBUF_FORMAT, NumPy also exports dtypes that the buffer protocol cannot describe, such as
  // bfloat16.
  Py_buffer exported;
  if (PyObject_GetBuffer(array.ptr(), &exported, writable ? PyBUF_WRITABLE : PyBUF_SIMPLE) != 0)
    throw nb::python_error();
  bytes_ = {static_cast<std::byte*>(exported.buf), static_cast<size_t>(exported.len)};
  PyBuffer_Release(&exported);  // the reference in array_ keeps NumPy from resizing the array
}

HeapOwner::HeapOwner(const Group& group, int64_t bytes, Device device) : group_(group) {
  const GilRelease released;
  heap_ = std::make_shared<Heap>(group, bytes, device);
  empty_allocation_ = heap_->allocate<std::byte>(0);
}

int64_t HeapOwner::allocate(int64_t bytes, std::string_view description) {
  const GilRelease released;
  // Heap::allocate compares only the byte counts, so compare the descriptions here.
  const auto descriptions = group_.group_impl()->agree("allocate", [&] {
    heap_->check();
    return FixedString(description);
  });
  bootstrap::check_same(descriptions, "what to allocate", &FixedString::view);
  return heap_->allocate<std::byte>(bytes).offset_bytes;
}

nb::object HeapOwner::view(Symmetric<std::byte> object, int peer) const {
  if (is_queued(peer)) return nb::none();
  const std::span<std::byte> bytes = heap_->at(object, peer);
  const nb::capsule owner(new std::shared_ptr<Heap>(heap_),
                          [](void* heap) noexcept { delete static_cast<std::shared_ptr<Heap>*>(heap); });
  const Device device = heap_->device();
  if (!device.is_cuda()) return nb::ndarray<nb::numpy, uint8_t>(bytes.data(), {bytes.size()}, owner).cast();
  return nb::ndarray<uint8_t>(bytes.data(), {bytes.size()}, owner, {}, nb::dtype<uint8_t>(),
                              nb::device::cuda::value, device.index)
      .cast();
}

void HeapOwner::retain_buffer(Buffer buffer, int peer) {
  if (is_queued(peer)) retained_buffers_.emplace(started_count_++, std::move(buffer));
}

void HeapOwner::complete_transfers(void (Heap::*call)() const) {
  const uint64_t completed_count = started_count_;  // other threads may start more during the call
  {
    const GilRelease released;
    (heap().*call)();
  }
  // Releasing a buffer can run Python code that re-enters this object, so each node is extracted first.
  while (!retained_buffers_.empty() && retained_buffers_.begin()->first < completed_count)
    retained_buffers_.extract(retained_buffers_.begin());
}

}  // namespace tokenferry::python
