// Runs a collective step for ranks that are threads of this process.
#pragma once

#include <format>
#include <future>
#include <system_error>
#include <vector>

namespace tokenferry {

// Returns body(rank) for each rank, or throws the lowest rank's error. No body starts until all threads have,
// since it would wait forever for a rank whose thread cannot be created.
template <class Body>
auto run_on_rank_threads(int size, const Body& body) {
  using Result = decltype(body(0));
  std::vector<std::future<Result>> futures;
  futures.reserve(size);
  std::promise<void> all_started;  // destroyed before `futures`, which releases the waiting threads
  const std::shared_future<void> start = all_started.get_future();
  for (int rank = 0; rank < size; ++rank) {
    try {
      futures.push_back(std::async(std::launch::async, [&body, start, rank] {
        start.get();
        return body(rank);
      }));
    } catch (const std::system_error& error) {
      throw std::system_error(
          error.code(), std::format("starting a thread for rank {} of {} (check `ulimit -u`)", rank, size));
    }
  }
  all_started.set_value();
  std::vector<Result> results;
  results.reserve(size);
  for (std::future<Result>& future : futures) results.push_back(future.get());
  return results;
}

}  // namespace tokenferry
