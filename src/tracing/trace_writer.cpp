// Times the calls and phases of one rank, and formats them as trace events.
#include "tracing/trace_writer.hpp"

#include <charconv>
#include <format>

#include "fault/peer_error.hpp"
#include "tracing/json.hpp"

namespace tokenferry::internal {
namespace {

// Uses integers: a double would lose the fraction of a microsecond timestamp since the Unix epoch.
std::string format_microseconds(int64_t ns) { return std::format("{}.{:03}", ns / 1000, ns % 1000); }

// The trace's thread id for an exchange: the first 7 hexadecimal digits of its id, which fit in an int.
int get_track_id(std::string_view exchange_id) {
  const std::string_view digits = exchange_id.substr(0, 7);
  int track_id = 0;
  std::from_chars(digits.data(), digits.data() + digits.size(), track_id, 16);
  return track_id;
}

}  // namespace

TraceWriter::TraceWriter(const std::string& path, const std::string& id, Backend& backend,
                         bool is_stream_ordered)
    : backend_(backend),
      is_stream_ordered_(is_stream_ordered),
      track_fields_(std::format(R"("pid":{},"tid":{})", backend.context().peers.rank, get_track_id(id))),
      file_(path) {
  const auto write_metadata = [&](std::string_view kind, const std::string& name) {
    file_ << std::format(R"({{"ph":"M",{},"name":{},"args":{{"name":{}}}}},)", track_fields_,
                         quote_json(kind), quote_json(name))
          << '\n';
  };
  file_ << "[\n";
  write_metadata("process_name", std::format("rank {}", backend.context().peers.rank));
  write_metadata("thread_name", "exchange " + id);
}

// A dispatch that allocates after its plan phase runs as two phase ranges, which are merged into one span.
bool TraceWriter::run(const RankCall& rank_call, moe::PhaseRange phases, Stream stream, uint64_t round) {
  if (phases.first != moe::kReceive) call_start_ns_ = get_wall_ns();
  const bool finished = !is_stream_ordered_ || backend_.run({&rank_call, 1}, phases, stream);
  const moe::Report& report = *backend_.context().report;
  for (moe::PhaseRange step = phases.slice_until_next_wait(phases.first);
       !is_stream_ordered_ && !step.empty(); step = phases.slice_until_next_wait(step.last)) {
    run_phase(rank_call, step, round);
    if (report.result != moe::RoundStatus::ok) break;
  }
  if (phases.last == moe::kReceive && (is_stream_ordered_ || report.result == moe::RoundStatus::ok))
    return finished;
  const auto get_call_name = [](const auto& call) {
    return call.kWaitsForHeaders ? name(call.operation()) : "refusal";
  };
  write_span(std::visit(get_call_name, rank_call.call), call_start_ns_, get_wall_ns(), round);
  return finished;
}

// A phase waits only at its start, until its last peer arrives, so the longest wait is drawn from `start_ns`.
// The plan phase is shown as the first part of "receive".
void TraceWriter::run_phase(const RankCall& rank_call, moe::PhaseRange phases, uint64_t round) {
  constexpr std::array kPhaseNames{"send", "receive", "receive", "finish"};
  std::vector<WaitCounters> waits = backend_.get_wait_counters();
  const int64_t start_ns = get_wall_ns();
  backend_.run({&rank_call, 1}, phases, nullptr);
  const int64_t end_ns = get_wall_ns();
  if (phases.first != moe::kReceive) phase_start_ns_ = start_ns;
  if (phases.last != moe::kReceive || backend_.context().report->result != moe::RoundStatus::ok)
    write_span(kPhaseNames.at(phases.first), phase_start_ns_, end_ns, round);

  const std::vector<WaitCounters> waits_after = backend_.get_wait_counters();
  for (size_t peer = 0; peer < waits.size(); ++peer)
    waits[peer].waited_ns = waits_after[peer].waited_ns - waits[peer].waited_ns;
  const auto longest_wait = std::ranges::max_element(waits, {}, &WaitCounters::waited_ns);
  if (longest_wait->waited_ns > 0)
    write_span(std::format("waiting for rank {}", longest_wait - waits.begin()), start_ns,
               std::min(start_ns + longest_wait->waited_ns, end_ns), round);
}

void TraceWriter::write_span(std::string_view name, int64_t start_ns, int64_t end_ns, uint64_t round) {
  const std::lock_guard lock(mutex_);
  file_ << std::format(R"({{"ph":"X",{},"name":{},"ts":{},"dur":{},"args":{{"round":{}}}}},)", track_fields_,
                       quote_json(name), format_microseconds(start_ns),
                       format_microseconds(std::max<int64_t>(end_ns - start_ns, 0)), round)
        << '\n';
}

bool TraceWriter::flush() {
  const std::lock_guard lock(mutex_);
  return file_.flush().good();
}

}  // namespace tokenferry::internal
