// Binds probe_dependencies, which reports whether CUDA, UCX and PMIx are usable.
#include "tokenferry/support.hpp"

#include <nanobind/stl/string.h>

#include "bindings.hpp"

namespace tokenferry::python {

void bind_support(nb::module_& module) {
  nb::class_<Availability>(module, "Availability")
      .def_ro("usable", &Availability::usable)
      .def_ro("text", &Availability::text);
  nb::class_<Dependencies>(module, "Dependencies")
      .def_ro("cuda", &Dependencies::cuda)
      .def_ro("ucx", &Dependencies::ucx)
      .def_ro("pmix", &Dependencies::pmix);
  module.def("probe_dependencies", probe_dependencies, WithoutGil());
}

}  // namespace tokenferry::python
