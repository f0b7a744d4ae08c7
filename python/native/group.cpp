// Binds Group, and connects its warnings and interrupt checks to Python.
#include "tokenferry/group.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <iostream>
#include <stdexcept>

#include "base/limits.hpp"
#include "bindings.hpp"

namespace tokenferry::python {
namespace {

// Issues a RuntimeWarning. If a filter turns it into an exception, that is reported as unraisable, since it
// cannot abort the wait. The library's own threads must not block on the GIL, so they write to stderr.
void emit_warning(const std::string& message) {
  if (PyGILState_GetThisThreadState() == nullptr) return void(std::cerr << "tokenferry: " + message + '\n');
  GilRelease::run_with_gil([&] {
    const nb::error_scope pending_error;
    if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "tokenferry: %s", message.c_str()) < 0)
      PyErr_WriteUnraisable(nullptr);
  });
}

// Python runs signal handlers only on the main thread, so other threads skip the check and the GIL.
GroupOptions make_group_options(double timeout_seconds, double warn_after_seconds) {
  const auto main_thread =
      nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  const auto interrupted = [main_thread] {
    if (PyThread_get_thread_ident() != main_thread) return false;
    bool has_raised = false;
    GilRelease::run_with_gil([&] { has_raised = PyErr_CheckSignals() != 0; });
    return has_raised;
  };
  using Seconds = std::chrono::duration<double>;
  return {Seconds(timeout_seconds), interrupted, Seconds(warn_after_seconds), emit_warning};
}

Group from_all_gather(int rank, int size, const nb::typed<nb::callable, nb::bytes(nb::bytes)>& all_gather,
                      double timeout, double warn_after) {
  const auto gather = [&](std::span<const std::byte> local_bytes, std::span<std::byte> gathered) {
    GilRelease::run_with_gil([&] {
      const auto joined = nb::cast<nb::bytes>(all_gather(nb::bytes(local_bytes.data(), local_bytes.size())));
      if (joined.size() != gathered.size())
        throw std::invalid_argument("all_gather must return every rank's bytes, in rank order");
      std::memcpy(gathered.data(), joined.data(), gathered.size());
    });
  };
  const GroupOptions options = make_group_options(timeout, warn_after);
  const GilRelease released;
  return Group({rank, size, gather}, options);
}

Group from_env(double timeout, double warn_after) {
  const GroupOptions options = make_group_options(timeout, warn_after);
  const GilRelease released;
  return Group::from_env(options);
}

std::vector<Group> for_threads(int size, double timeout, double warn_after) {
  const GroupOptions options = make_group_options(timeout, warn_after);
  const GilRelease released;
  return Group::for_threads(size, options);
}

}  // namespace

void bind_group(nb::module_& module) {
  module.attr("MAX_RANKS") = kMaxRanks;
  nb::class_<Group>(module, "Group")
      .def_static("from_all_gather", from_all_gather)
      .def_static("from_env", from_env)
      .def_static("for_threads", for_threads)
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def("path", &Group::path)
      .def("barrier", &Group::barrier, WithoutGil())
      .def(
          "all_gather",
          [](const Group& self, const std::vector<int64_t>& numbers) { return self.all_gather(numbers); },
          WithoutGil())
      .def(
          "shrink",
          [](const Group& self, const std::vector<int64_t>& without, bool require_majority) {
            return self.shrink(without, require_majority);
          },
          WithoutGil())
      .def_prop_ro("former_ranks", &Group::former_ranks)
      .def("refuse", &Group::refuse, WithoutGil())
      .def("close", &Group::close, WithoutGil());
}

}  // namespace tokenferry::python
