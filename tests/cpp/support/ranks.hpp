// Runs ranks as threads, and provides the exception matchers that the tests share.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <latch>
#include <thread>
#include <vector>

#include "device.hpp"
#include "paths.hpp"

namespace tokenferry::test {

// ThreadSanitizer does not instrument the load inside libstdc++ that ends wait(), so try_wait() repeats it.
struct Latch : std::latch {
  using std::latch::latch;

  void wait() const {
    while (!try_wait()) std::latch::wait();
  }
  void arrive_and_wait() {
    count_down();
    wait();
  }
};

using testing::AllOf;
using testing::ElementsAre;
using testing::ElementsAreArray;
using testing::HasSubstr;
using testing::Property;
using testing::Throws;
using testing::ThrowsMessage;

using Ints = std::vector<int32_t>;
using Floats = std::vector<float>;

inline void run_ranks(int size, const std::function<void(const Group&)>& body, double timeout_seconds = 60,
                      Path path = get_selected_path()) {
  std::vector<std::jthread> threads;
  for (const Group& group : make_groups(size, timeout_seconds, path)) {
    threads.emplace_back([&body, group] {
      try {
        body(group);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "rank " << group.rank() << ": " << error.what();
        group.close();
      }
    });
  }
}

// The round count for race tests. It is lower on a GPU and for queued peers, where rounds cost more and races
// show up sooner.
inline int get_race_round_count() {
  return get_test_device().is_cuda() ? 40 : get_selected_path() == Path::mapped ? 1000 : 200;
}

// Matches a call that throws an Error whose ranks() equal `ranks` and whose message contains `substring`.
template <class Error = PeerError>
auto throws_peer_error(const std::vector<int>& ranks, const std::string& substring) {
  return Throws<Error>(
      AllOf(Property(&PeerError::ranks, ranks), Property(&std::exception::what, HasSubstr(substring))));
}

// Matches a call that throws an Error whose message contains `substring`.
template <class Error = std::invalid_argument>
auto throws_message(const std::string& substring) {
  return ThrowsMessage<Error>(HasSubstr(substring));
}

// Invokes `call` exactly once and matches its exception. EXPECT_THAT would invoke it again to explain a
// mismatch.
template <class Call, class Matcher>
void expect_that(Call call, const Matcher& matcher) {
  std::exception_ptr thrown;
  try {
    call();
  } catch (...) {
    thrown = std::current_exception();
  }
  EXPECT_THAT([&] { thrown ? std::rethrow_exception(thrown) : void(); }, matcher);
}

}  // namespace tokenferry::test
