// The entry point of the test programs. --path=NAME selects how ranks communicate; see paths.hpp.
#include <cstdlib>
#include <string>

#include "ranks.hpp"

namespace tokenferry::test {
namespace {

constexpr std::string_view kSkipPathIndependentSuites =
    "-*Processes.*:TwoGpus.*:Streams.*:Graphs.*:DeferredErrors.*:Arguments.*:DeviceMemory.*:CgroupLimits.*:"
    "FailureDetector.*:Mapping.*:Shrink.*Minority*:Shrink.*Partition:Shrink.*WithoutIt:"
    "TransportConfig.*:Proxy.*:Xscale.*:Numbers.*:*/Pool.*:*RowKernels*";

// Reports every test as skipped, rather than passed, if the device is missing.
class SkipWithoutDevice : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo&) override {
    if (!is_device_present()) GTEST_SKIP() << "there is no GPU";
  }
};

}  // namespace
}  // namespace tokenferry::test

int main(int argc, char** argv) {
  // Restricts UCX to the loopback interface unless the environment overrides it.
  setenv("UCX_TLS", "tcp", 0);
  setenv("UCX_NET_DEVICES", "lo", 0);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);  // a blocked stream must not block others
  setenv("CUDA_MODULE_LOADING", "EAGER", 0);       // required by a Heap with queued peers
  constexpr std::string_view kPathFlag = "--path=";
  for (const std::string_view argument : std::span(argv, argc)) {
    if (!argument.starts_with(kPathFlag)) continue;
    tokenferry::test::select_path(argument.substr(kPathFlag.size()));
    // An explicit --gtest_filter overrides this one.
    GTEST_FLAG_SET(filter, std::string(tokenferry::test::kSkipPathIndependentSuites)
                               .append(tokenferry::test::get_slow_test_filter()));
  }
  testing::InitGoogleMock(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new tokenferry::test::SkipWithoutDevice);
  return RUN_ALL_TESTS();
}
