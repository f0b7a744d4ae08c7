// Serializes one rank's statistics as JSON, and replaces the file atomically.
#include "tracing/statistics_writer.hpp"

#include <format>
#include <fstream>

#include "base/at_exit.hpp"
#include "tracing/json.hpp"

namespace tokenferry::internal {
namespace {

constexpr int64_t kSaveIntervalNs = 1'000'000'000;

}  // namespace

StatisticsWriter::StatisticsWriter(Backend& backend, const ExchangeConfig& config)
    : backend_(backend),
      config_(config),
      id_(config.id.data(), 16),
      path_prefix_(config.tracing.directory / std::format("{}.rank{}", id_, backend.context().peers.rank)) {
  if (config.tracing.trace)
    trace_writer_.emplace(path_prefix_ + ".trace.json", id_, backend, config.device.is_cuda());
  save();
  AtExit<StatisticsWriter, &StatisticsWriter::save>::add(this);
}

StatisticsWriter::~StatisticsWriter() {
  AtExit<StatisticsWriter, &StatisticsWriter::save>::remove(this);
  save();
}

bool StatisticsWriter::run(const RankCall& rank_call, moe::PhaseRange phases, Stream stream, uint64_t round) {
  const bool finished = trace_writer_ ? trace_writer_->run(rank_call, phases, stream, round)
                                      : backend_.run({&rank_call, 1}, phases, stream);
  if (get_steady_ns() - last_save_ns_ >= kSaveIntervalNs && !backend_.is_capturing(stream)) save();
  return finished;
}

void StatisticsWriter::save() {
  const std::lock_guard lock(mutex_);
  last_save_ns_ = get_steady_ns();
  try {
    std::ofstream file(path_prefix_ + ".tmp");
    file << format_json();
    file.close();
    if (!file || (trace_writer_ && !trace_writer_->flush()))
      throw std::system_error(errno, std::generic_category());
    std::filesystem::rename(path_prefix_ + ".tmp", path_prefix_ + ".json");
  } catch (const std::exception& error) {
    if (!std::exchange(warned_, true))
      backend_.heap().peers().host->failure_detector->warn(
          std::format("cannot write {}.json: {}", path_prefix_, error.what()));
  }
}

std::string StatisticsWriter::format_json() const {
  const Statistics statistics = backend_.get_statistics();
  const Peers& peers = backend_.context().peers;
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::string fields;
  const auto add_field = [&](std::string_view key, const auto& value) {
    // std::format prints a range of integers as a JSON array.
    fields += std::format("{}{}:{}", fields.empty() ? '{' : ',', quote_json(key), value);
  };
  add_field("format", quote_json("tokenferry-statistics"));
  add_field("version", 1);
  add_field("id", quote_json(id_));
  add_field("rank", peers.rank);
  add_field("size", peers.size);
  add_field("host", quote_json(host.data()));
  add_field("pid", ::getpid());
  add_field("device", quote_json(config_.device.is_cuda() ? "cuda" : "cpu"));
  add_field("started", std::format("{:.6f}", static_cast<double>(start_wall_ns_) / 1e9));
  add_field("seconds", std::format("{:g}", static_cast<double>(get_steady_ns() - start_steady_ns_) / 1e9));
  add_field("num_experts", config_.experts);
  add_field("hidden", config_.params.row.hidden);
  add_field("topk", config_.params.topk);
  add_field("dtype", quote_json(name(config_.params.row.dtype)));
  add_field("placement", config_.owners());
  add_field("rounds", statistics.rounds);
  add_field("waits", statistics.waits);
  add_field("waited_ns", statistics.waited_ns);
  add_field("longest_wait_ns", statistics.longest_wait_ns);
  add_field("sent_bytes", statistics.sent_bytes);
  add_field("returned_bytes", statistics.returned_bytes);
  add_field("rows_per_expert", statistics.rows_per_expert);
  add_field("masked", backend_.get_masked_ranks());
  return fields + "}\n";
}

}  // namespace tokenferry::internal
