// Shared declarations of the native module tokenferry._core. Calls that may block release the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>

#include <optional>

#include "gil.hpp"
#include "tokenferry/exchange.hpp"

namespace tokenferry::python {

namespace nb = nanobind;

// A View that keeps the caller's array alive.
struct Input {
  nb::ndarray<nb::ro> array;
  View view;
};

inline std::optional<View> get_optional_view(const Input* input) {
  return input != nullptr ? std::optional(input->view) : std::nullopt;
}

// For an array that the library uses after the call has returned, or writes to.
inline Array make_owning_array(const Input& input, Device device) {
  const View& view = input.view;
  return {{std::make_shared<Input>(input), const_cast<void*>(view.data)},
          device,
          view.dtype,
          view.rows,
          view.columns};
}

inline Payload make_payload(const Input& rows, const Input* scales) {
  return scales != nullptr ? Payload(rows.view, scales->view) : Payload(rows.view);
}

// Python passes a GPU as its index, the CPU as None, and a stream as its integer handle.
inline Device make_device(std::optional<int> gpu) { return gpu ? Device::cuda(*gpu) : Device::cpu(); }
inline std::optional<int> get_gpu_index(Device device) {
  return device.is_cuda() ? std::optional(device.index) : std::nullopt;
}
inline Stream to_stream(uintptr_t address) { return reinterpret_cast<Stream>(address); }

void register_exception_translator();
void bind_arrays(nb::module_& module);
void bind_group(nb::module_& module);
void bind_options(nb::module_& module);
void bind_results(nb::module_& module);
void bind_local_calls(nb::module_& module);
void bind_exchange(nb::module_& module);
void bind_lockstep(nb::module_& module);
void bind_heap(nb::module_& module);
void bind_support(nb::module_& module);
void bind_bench(nb::module_& module);

}  // namespace tokenferry::python
