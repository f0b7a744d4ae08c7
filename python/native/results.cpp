// Binds the result types.
#include <nanobind/stl/vector.h>

#include "bindings.hpp"

namespace tokenferry::python {
namespace {

// Fields are returned by copy, so that a field does not keep its parent object alive.
constexpr auto kCopy = nb::rv_policy::copy;

template <class Result>
void bind_pending(nb::module_& module, const char* name) {
  nb::class_<Pending<Result>>(module, name)
      .def(
          "wait", [](const Pending<Result>& self, uintptr_t stream) { return self.wait(to_stream(stream)); },
          WithoutGil())
      .def("request_round_flags", &Pending<Result>::request_round_flags)
      .def_prop_ro("round_flags", &Pending<Result>::get_round_flags)
      .def("unfilled", &Pending<Result>::unfilled);
}

}  // namespace

void bind_results(nb::module_& module) {
  nb::class_<Layout>(module, "Layout")
      .def_ro("tokens_per_expert", &Layout::tokens_per_expert, kCopy)
      .def_ro("tokens_per_rank", &Layout::tokens_per_rank, kCopy)
      .def_ro("is_token_in_rank", &Layout::is_token_in_rank, kCopy)
      .def_ro("send_token_idx", &Layout::send_token_idx, kCopy);
  nb::class_<Notification>(module, "Notification")
      .def_ro("send_offset", &Notification::send_offset, kCopy)
      .def_ro("recv_count", &Notification::recv_count, kCopy)
      .def_ro("recv_offset", &Notification::recv_offset, kCopy)
      .def_ro("put_offset", &Notification::put_offset, kCopy)
      .def_ro("recv_tokens_per_expert", &Notification::recv_tokens_per_expert, kCopy)
      .def_ro("total_recv_tokens", &Notification::total_recv_tokens)
      .def_ro("max_batch", &Notification::max_batch);
  nb::class_<Gradients>(module, "Gradients")
      .def_ro("rows", &Gradients::rows, kCopy)
      .def_ro("weights", &Gradients::weights, kCopy);
  nb::class_<Batch>(module, "Batch")
      .def_ro("rows", &Batch::rows, kCopy)
      .def_ro("tokens_per_expert", &Batch::tokens_per_expert, kCopy)
      .def_ro("sources", &Batch::sources, kCopy)
      .def_ro("scales", &Batch::scales, kCopy)
      .def_ro("weights", &Batch::weights, kCopy)
      .def_ro("expert_ids", &Batch::expert_ids, kCopy)
      .def_ro("ends", &Batch::ends, kCopy)
      .def_ro("rank_ends", &Batch::rank_ends, kCopy)
      .def_ro("incomplete", &Batch::incomplete, kCopy)
      .def_prop_ro("token_count", &Batch::get_token_count)
      .def_prop_ro("is_static", &Batch::is_static)
      .def("route", &Batch::route);
  nb::class_<Statistics>(module, "Statistics")
      .def_ro("rounds", &Statistics::rounds)
      .def_ro("waits", &Statistics::waits)
      .def_ro("waited_ns", &Statistics::waited_ns)
      .def_ro("longest_wait_ns", &Statistics::longest_wait_ns)
      .def_ro("sent_bytes", &Statistics::sent_bytes)
      .def_ro("returned_bytes", &Statistics::returned_bytes)
      .def_ro("rows_per_expert", &Statistics::rows_per_expert);
  bind_pending<Batch>(module, "PendingBatch");
  bind_pending<Array>(module, "PendingArray");
  bind_pending<Gradients>(module, "PendingGradients");
}

}  // namespace tokenferry::python
