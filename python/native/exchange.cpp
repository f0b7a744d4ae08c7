// Binds Exchange.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"

namespace tokenferry::python {
namespace {

// Rarely used options arrive as one optional tuple, so that common calls convert a single argument.
// static_rows, stride, scale_layout, token_limit
using LayoutArgs = std::tuple<int64_t, int64_t, ScaleLayout, int64_t>;
using OptionalInput = std::optional<const Input*>;
// topk_weights, first bias, second bias, out, by_rank
using ReduceArgs = std::tuple<OptionalInput, OptionalInput, OptionalInput, OptionalInput, bool>;

CombineOptions make_combine_options(const Exchange& exchange, uintptr_t stream, uint8_t round_flags,
                                    const std::optional<ReduceArgs>& reduce_args) {
  CombineOptions options{to_stream(stream), round_flags};
  if (!reduce_args) return options;
  const auto& [weights, first_bias, second_bias, out, by_rank] = *reduce_args;
  const auto get_view = [](OptionalInput input) { return get_optional_view(input.value_or(nullptr)); };
  options.topk_weights = get_view(weights);
  options.bias = {get_view(first_bias), get_view(second_bias)};
  options.by_rank = by_rank;
  if (out) options.out = make_owning_array(**out, exchange.device());
  return options;
}

// These are templates because each call and its asynchronous variant have the same parameters.
template <auto kCall>
void bind_dispatch(nb::class_<Exchange>& exchange, const char* name) {
  exchange.def(
      name,
      [](Exchange& self, const Input& x, const Input* scales, Quantization quantize, const Input& ids,
         const Input* weights, int64_t align, bool expand, bool static_shape, uintptr_t stream,
         uint8_t round_flags, const std::optional<LayoutArgs>& layout_args, bool zero_unused_rows) {
        const auto [static_rows, stride, scale_layout, token_limit] = layout_args.value_or(LayoutArgs());
        return (self.*kCall)(make_payload(x, scales), ids.view, get_optional_view(weights),
                             {align, static_shape, to_stream(stream), quantize, expand, round_flags,
                              static_rows, stride, scale_layout, token_limit, zero_unused_rows});
      },
      nb::arg("x"), nb::arg("scales").none(), nb::arg("quantize"), nb::arg("ids"), nb::arg("weights").none(),
      nb::arg("align"), nb::arg("expand"), nb::arg("static"), nb::arg("stream"), nb::arg("round_flags") = 0,
      nb::arg("layout_args") = nb::none(), nb::arg("zero_unused_rows") = false, WithoutGil());
}

template <auto kCall>
void bind_redispatch(nb::class_<Exchange>& exchange, const char* name) {
  exchange.def(
      name,
      [](Exchange& self, const Input& x, const Input* scales, Quantization quantize, const Batch& batch,
         uintptr_t stream, uint8_t round_flags, bool zero_unused_rows) {
        return (self.*kCall)(make_payload(x, scales), batch,
                             {quantize, to_stream(stream), round_flags, zero_unused_rows});
      },
      nb::arg("x"), nb::arg("scales").none(), nb::arg("quantize"), nb::arg("batch"), nb::arg("stream"),
      nb::arg("round_flags") = 0, nb::arg("zero_unused_rows") = false, WithoutGil());
}

template <auto kCall>
void bind_combine(nb::class_<Exchange>& exchange, const char* name) {
  exchange.def(
      name,
      [](Exchange& self, const Input& y, const Batch& batch, uintptr_t stream, uint8_t round_flags,
         const std::optional<ReduceArgs>& reduce_args) {
        return (self.*kCall)(y.view, batch, make_combine_options(self, stream, round_flags, reduce_args));
      },
      nb::arg("y"), nb::arg("batch"), nb::arg("stream"), nb::arg("round_flags") = 0,
      nb::arg("reduce_args") = nb::none(), WithoutGil());
}

template <auto kCall>
void bind_dispatch_backward(nb::class_<Exchange>& exchange, const char* name) {
  exchange.def(
      name,
      [](Exchange& self, const Input* rows, const Input* weights, const Batch& batch, uintptr_t stream,
         const std::optional<ReduceArgs>& reduce_args) {
        return (self.*kCall)(get_optional_view(rows), get_optional_view(weights), batch,
                             make_combine_options(self, stream, 0, reduce_args));
      },
      nb::arg("rows").none(), nb::arg("weights").none(), nb::arg("batch"), nb::arg("stream"),
      nb::arg("reduce_args") = nb::none(), WithoutGil());
}

}  // namespace

void bind_exchange(nb::module_& module) {
  nb::class_<Exchange> exchange(module, "Exchange");
  bind_dispatch<&Exchange::dispatch>(exchange, "dispatch");
  bind_dispatch<&Exchange::dispatch_async>(exchange, "dispatch_async");
  bind_redispatch<&Exchange::redispatch>(exchange, "redispatch");
  bind_redispatch<&Exchange::redispatch_async>(exchange, "redispatch_async");
  bind_combine<&Exchange::combine>(exchange, "combine");
  bind_combine<&Exchange::combine_async>(exchange, "combine_async");
  bind_dispatch_backward<&Exchange::dispatch_backward>(exchange, "dispatch_backward");
  bind_dispatch_backward<&Exchange::dispatch_backward_async>(exchange, "dispatch_backward_async");
  exchange
      .def(nb::new_([](const Group& group, const ExchangeOptions& options) {
        const GilRelease released;
        return Exchange(group, options);
      }))
      .def(
          "combine_backward",
          [](Exchange& self, const Input& gradient, const Input* y, const Batch& batch, uintptr_t stream) {
            return self.combine_backward(gradient.view, get_optional_view(y), batch, to_stream(stream));
          },
          nb::arg("gradient"), nb::arg("y").none(), nb::arg("batch"), nb::arg("stream"), WithoutGil())
      .def(
          "combine_backward_async",
          [](Exchange& self, const Input& gradient, const Input* y, const Batch& batch, uintptr_t stream) {
            return self.combine_backward_async(
                gradient.view,
                y != nullptr ? std::optional(make_owning_array(*y, self.device())) : std::nullopt, batch,
                to_stream(stream));
          },
          nb::arg("gradient"), nb::arg("y").none(), nb::arg("batch"), nb::arg("stream"), WithoutGil())
      .def("export_route",
           [](const Exchange& self, const Batch& batch) {
             const RouteTables tables = self.export_route(batch);
             return std::tuple(tables.send_tables, tables.recv_tables);
           })
      .def("import_route",
           [](const Exchange& self, const Input& send_tables, const Input& recv_tables, int64_t row_count,
              int64_t token_count, int64_t align, bool expand, bool is_static, uintptr_t stream) {
             return self.import_route({make_owning_array(send_tables, self.device()),
                                       make_owning_array(recv_tables, self.device()), token_count, row_count,
                                       align, expand, is_static},
                                      to_stream(stream));
           })
      .def_prop_ro("failed_round", &Exchange::get_failed_round)
      .def_prop_ro("round_count", &Exchange::get_round_count)
      .def(
          "get_round_flags",
          [](Exchange& self, uintptr_t stream) { return self.get_round_flags(to_stream(stream)); },
          WithoutGil())
      .def(
          "statistics", [](Exchange& self, uintptr_t stream) { return self.statistics(to_stream(stream)); },
          WithoutGil())
      .def(
          "masked_ranks",
          [](Exchange& self, uintptr_t stream) { return self.masked_ranks(to_stream(stream)); }, WithoutGil())
      .def(
          "mask", [](Exchange& self, int64_t rank, uintptr_t stream) { self.mask(rank, to_stream(stream)); },
          WithoutGil())
      .def("empty_like", [](Exchange& self, const Batch& batch,
                            uintptr_t stream) { return self.empty_like(batch, to_stream(stream)); })
      .def(
          "notify_dispatch",
          [](Exchange& self, const Layout& layout, uintptr_t stream) {
            return self.notify_dispatch(layout, to_stream(stream));
          },
          WithoutGil())
      .def(
          "refuse",
          [](Exchange& self, std::string_view reason, uintptr_t stream) {
            self.refuse(reason, to_stream(stream));
          },
          WithoutGil())
      .def(
          "check", [](Exchange& self, uintptr_t stream) { self.check(to_stream(stream)); }, WithoutGil())
      .def_prop_ro("gpu", [](const Exchange& self) { return get_gpu_index(self.device()); })
      .def_prop_ro("local_experts", &Exchange::local_experts)
      .def_prop_ro("placement", &Exchange::placement)
      .def("peek_masked_ranks", &Exchange::peek_masked_ranks, WithoutGil())
      .def("set_sms", &Exchange::set_sms)
      .def(
          "invalidate_graphs",
          [](Exchange& self, uintptr_t stream) { self.invalidate_graphs(to_stream(stream)); }, WithoutGil())
      .def("close", [](Exchange& self, uintptr_t stream) { self.close(to_stream(stream)); }, WithoutGil());
}

}  // namespace tokenferry::python
