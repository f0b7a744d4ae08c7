// Binds Heap: allocation, transfers, signals and synchronization.
#include <nanobind/stl/string_view.h>

#include "heap_owner.hpp"

namespace tokenferry::python {
namespace {

enum class Mode { blocking, non_blocking };

uint64_t parse_epoch(nb::handle epoch) { return parse_integer_bits("epoch", epoch, 0, UINT64_MAX); }

// Returns a binding that invokes `call(heap, symmetric_bytes, local_bytes, peer)`.
template <class Call>
auto make_transfer_binding(WorkRequest::Verb verb, Mode mode, Call call) {
  return [=](HeapOwner& self, int64_t offset, nb::handle array, nb::handle peer) {
    const int rank = self.parse_rank("peer", peer);
    Buffer buffer(array, verb == WorkRequest::Verb::read);
    self.call_on_peer(rank, buffer.bytes().size(), [&](const Heap& heap) {
      call(heap, buffer.make_symmetric(offset), buffer.bytes(), rank);
    });
    if (mode == Mode::non_blocking) self.retain_buffer(std::move(buffer), rank);
  };
}

void bind_transfers(nb::class_<HeapOwner>& owner) {
  const auto bind = [&](const char* name, WorkRequest::Verb verb, Mode mode, auto call) {
    owner.def(name, make_transfer_binding(verb, mode, call), nb::arg("offset"), nb::arg("array"),
              nb::arg("peer").none());
  };
  bind("put", WorkRequest::Verb::write, Mode::blocking,
       [](const Heap& heap, auto to, auto from, int peer) { heap.put(to, from, peer); });
  bind("put_nbi", WorkRequest::Verb::write, Mode::non_blocking,
       [](const Heap& heap, auto to, auto from, int peer) { heap.put_nbi(to, from, peer); });
  bind("get", WorkRequest::Verb::read, Mode::blocking,
       [](const Heap& heap, auto from, auto to, int peer) { heap.get(to, from, peer); });
  bind("get_nbi", WorkRequest::Verb::read, Mode::non_blocking,
       [](const Heap& heap, auto from, auto to, int peer) { heap.get_nbi(to, from, peer); });
}

void put_signal(HeapOwner& self, int64_t offset, nb::handle array, int64_t signal, nb::handle epoch,
                nb::handle peer) {
  const int rank = self.parse_rank("peer", peer);
  const uint64_t value = parse_epoch(epoch);
  const Buffer buffer(array, false);
  self.call_on_peer(rank, buffer.bytes().size(), [&](const Heap& heap) {
    heap.put_signal(buffer.make_symmetric(offset), buffer.bytes(), {signal, 1}, value, rank);
  });
}

void send_signal(HeapOwner& self, int64_t signal, nb::handle epoch, nb::handle peer) {
  const int rank = self.parse_rank("peer", peer);
  const uint64_t value = parse_epoch(epoch);
  self.call_on_peer(rank, sizeof(value), [&](const Heap& heap) { heap.signal({signal, 1}, value, rank); });
}

void wait_signal(HeapOwner& self, int64_t signal, nb::handle epoch, nb::handle writer) {
  const int rank = self.parse_rank("writer", writer);
  const uint64_t value = parse_epoch(epoch);
  const GilRelease released;
  self.heap().wait({signal, 1}, value, rank);
}

double get_wait_seconds(HeapOwner& self, nb::handle peer) {
  const int rank = self.parse_rank("peer", peer);
  const GilRelease released;
  return std::chrono::duration<double>(self.heap().waited_for(rank)).count();
}

}  // namespace

void bind_heap(nb::module_& module) {
  module.attr("SIGNAL_BYTES") = sizeof(Signal);
  // Accepting None gives it the same error message as any other non-integer.
  const auto peer = nb::arg("peer").none();
  const auto epoch = nb::arg("epoch").none();

  nb::class_<HeapOwner> owner(module, "Heap");
  owner
      .def(
          "__init__",
          [](HeapOwner* self, const Group& group, int64_t bytes, std::optional<int> gpu) {
            new (self) HeapOwner(group, bytes, make_device(gpu));
          },
          nb::arg("group"), nb::arg("bytes"), nb::arg("gpu").none())
      .def_prop_ro("gpu", [](const HeapOwner& self) { return get_gpu_index(self.heap().device()); })
      .def_prop_ro("has_unfinished_transfers", &HeapOwner::has_unfinished_transfers)
      .def("allocate", &HeapOwner::allocate)
      .def(
          "view",
          [](HeapOwner& self, int64_t offset, int64_t bytes, nb::handle rank) {
            return self.view({offset, bytes}, self.parse_rank("peer", rank));
          },
          nb::arg("offset"), nb::arg("bytes"), peer)
      .def(
          "queued",
          [](HeapOwner& self, nb::handle rank) { return self.is_queued(self.parse_rank("peer", rank)); },
          peer)
      .def("put_signal", put_signal, nb::arg("offset"), nb::arg("array"), nb::arg("signal"), epoch, peer)
      .def("signal", send_signal, nb::arg("signal"), epoch, peer)
      .def("wait", wait_signal, nb::arg("signal"), epoch, nb::arg("writer").none())
      .def_static("fence", Heap::fence)
      .def("quiet", [](HeapOwner& self) { self.complete_transfers(&Heap::quiet); })
      .def("barrier", [](HeapOwner& self) { self.complete_transfers(&Heap::barrier); })
      .def("close", [](HeapOwner& self) { self.complete_transfers(&Heap::close); })
      .def(
          "check", [](HeapOwner& self) { self.heap().check(); }, WithoutGil())
      .def("waited_for", get_wait_seconds, peer);
  bind_transfers(owner);
  bind_atomics(owner);
}

}  // namespace tokenferry::python
