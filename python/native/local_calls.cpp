// Binds the functions that need no Group.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "moe/placement.hpp"
#include "tokenferry/memory.hpp"
#include "tokenferry/quantize.hpp"
#include "torch_allocator.hpp"

namespace tokenferry::python {

void bind_local_calls(nb::module_& module) {
  module.def("make_default_placement", [](int64_t expert_count, int64_t rank_count) {
    std::vector<int32_t> table = moe::make_placement_table(expert_count, rank_count, {});
    table.resize(expert_count);  // the table starts with each expert's rank
    return table;
  });
  module.def("simd_targets", simd_targets);
  module.def(
      "dispatch_layout",
      [](const Input& ids, int64_t experts, int64_t ranks, const std::vector<int64_t>& placement,
         int64_t workers, bool validate, std::optional<int> gpu, uintptr_t stream) {
        return dispatch_layout(ids.view, experts, ranks,
                               {placement, workers, make_device(gpu), to_stream(stream),
                                gpu ? get_torch_allocator() : nullptr, validate});
      },
      nb::arg("ids"), nb::arg("experts"), nb::arg("ranks"), nb::arg("placement"), nb::arg("workers"),
      nb::arg("validate"), nb::arg("gpu").none(), nb::arg("stream"), WithoutGil());
  module.def(
      "dequantize",
      [](const Input& rows, const Input& scales, const Input& out, std::optional<int> gpu, uintptr_t stream) {
        dequantize(rows.view, scales.view, make_owning_array(out, make_device(gpu)), to_stream(stream));
      },
      nb::arg("rows"), nb::arg("scales"), nb::arg("out"), nb::arg("gpu").none(), nb::arg("stream"),
      WithoutGil());
  module.def("plan_memory", [](int64_t ranks, const ExchangeOptions& options, int64_t align, bool queued) {
    const MemoryPlan plan = plan_memory(ranks, options, {align, queued});
    return std::tuple(plan.buffer_bytes, plan.batch_bytes, plan.pool_bytes, plan.result_bytes,
                      plan.network_bytes, plan.total_bytes());
  });
}

}  // namespace tokenferry::python
