// Binds Lockstep.
#include "tokenferry/lockstep.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"

namespace tokenferry::python {
namespace {

using Inputs = std::vector<const Input*>;

std::vector<View> make_views(const Inputs& inputs) {
  std::vector<View> result;
  result.reserve(inputs.size());
  for (const Input* input : inputs) result.push_back(input->view);
  return result;
}

using Payloads = std::vector<std::pair<const Input*, std::optional<const Input*>>>;

std::vector<Payload> make_payloads(const Payloads& inputs) {
  std::vector<Payload> result;
  result.reserve(inputs.size());
  for (const auto& [rows, scales] : inputs) result.push_back(make_payload(*rows, scales.value_or(nullptr)));
  return result;
}

}  // namespace

void bind_lockstep(nb::module_& module) {
  nb::class_<Lockstep>(module, "Lockstep")
      .def(nb::init<int, const ExchangeOptions&>())
      .def(
          "dispatch",
          [](Lockstep& self, const Payloads& x, Quantization quantize, const Inputs& ids,
             const Inputs& weights, int64_t align, bool expand, bool static_shape, uintptr_t stream,
             bool zero_unused_rows) {
            return self.dispatch(make_payloads(x), make_views(ids), make_views(weights),
                                 {.align = align,
                                  .static_shape = static_shape,
                                  .stream = to_stream(stream),
                                  .quantize = quantize,
                                  .expand = expand,
                                  .zero_unused_rows = zero_unused_rows});
          },
          WithoutGil())
      .def(
          "redispatch",
          [](Lockstep& self, const Payloads& x, Quantization quantize, const std::vector<Batch>& batches,
             uintptr_t stream, bool zero_unused_rows) {
            return self.redispatch(
                make_payloads(x), batches,
                {.quantize = quantize, .stream = to_stream(stream), .zero_unused_rows = zero_unused_rows});
          },
          WithoutGil())
      .def(
          "combine",
          [](Lockstep& self, const Inputs& y, const std::vector<Batch>& batches, uintptr_t stream) {
            return self.combine(make_views(y), batches, to_stream(stream));
          },
          WithoutGil())
      .def("empty_like", [](Lockstep& self, int rank, const Batch& batch,
                            uintptr_t stream) { return self.empty_like(rank, batch, to_stream(stream)); })
      .def(
          "check", [](Lockstep& self, uintptr_t stream) { self.check(to_stream(stream)); }, WithoutGil())
      .def_prop_ro("gpu", [](const Lockstep& self) { return get_gpu_index(self.device()); });
}

}  // namespace tokenferry::python
