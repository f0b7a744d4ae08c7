// Writes one rank's statistics to a file for `tokenferry report`. docs/diagnosis.md specifies the format.
#pragma once

#include <mutex>
#include <optional>
#include <string>

#include "exchange/config.hpp"
#include "tracing/trace_writer.hpp"

namespace tokenferry::internal {

class StatisticsWriter {
 public:
  // `backend` and `config` must outlive the writer. Saves on construction, on destruction and at process
  // exit.
  StatisticsWriter(Backend& backend, const ExchangeConfig& config);
  StatisticsWriter(const StatisticsWriter&) = delete;
  StatisticsWriter& operator=(const StatisticsWriter&) = delete;
  ~StatisticsWriter();

  // Wraps Backend::run for this rank. Saves once a second, so that a killed rank leaves recent statistics.
  bool run(const RankCall& rank_call, moe::PhaseRange phases, Stream stream, uint64_t round);
  // A write error must not end the job, so it produces one warning instead of an exception.
  void save();

 private:
  std::string format_json() const;

  Backend& backend_;
  const ExchangeConfig& config_;
  std::string id_;
  std::string path_prefix_;
  int64_t start_wall_ns_ = get_wall_ns();
  int64_t start_steady_ns_ = get_steady_ns();
  std::optional<TraceWriter> trace_writer_;
  std::mutex mutex_;
  std::atomic<int64_t> last_save_ns_ = 0;
  bool warned_ = false;
};

}  // namespace tokenferry::internal
