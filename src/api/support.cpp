// Run-time detection of SIMD targets, CUDA, UCX and PMIx.
#include "tokenferry/support.hpp"

#include <format>

#include "backend/cpu/row_kernels.hpp"
#include "backend/cuda/cuda_support.hpp"
#include "bootstrap/launchers.hpp"
#include "tokenferry/exchange.hpp"
#include "transport/ucx/ucx_transport.hpp"

namespace tokenferry {
namespace {

// `describe` returns what it found, or throws if the component is unusable.
Availability probe_component(std::string (*describe)()) {
  try {
    return {true, describe()};
  } catch (const std::exception& error) {
    return {false, error.what()};
  }
}

}  // namespace

std::vector<std::string> simd_targets() {
  std::vector<std::string> names;
  for (const cpu::RowKernels& kernels : cpu::get_supported_row_kernels()) names.emplace_back(kernels.name);
  return names;
}

Dependencies probe_dependencies() {
  return {probe_component([] { return std::format("GPU {} is usable", internal::resolve_gpu(-1)); }),
          probe_component(transport::ucx_version), probe_component(bootstrap::pmix_version)};
}

}  // namespace tokenferry
