// Formats the message of a failed round, and selects its exception type.
#include "exchange/round_error.hpp"

#include <algorithm>
#include <format>

#include "base/limits.hpp"
#include "exchange/payload_validation.hpp"
#include "exchange/validation.hpp"
#include "fault/peer_error.hpp"
#include "tokenferry/error.hpp"

namespace tokenferry::internal {
namespace {

using moe::ErrorCode;

std::string describe_argument(int64_t key, int64_t value) {
  switch (static_cast<moe::HeaderField>(key)) {
    case moe::HeaderField::batch:
      return std::format("the batch of round {}", value);
    case moe::HeaderField::align:
      return std::format("align={}", value);
    case moe::HeaderField::expand:
      return value != 0 ? "expand=true" : "expand=false";
    case moe::HeaderField::stride:
      return std::format("stride={}", value);
    case moe::HeaderField::token_limit:
      return value != 0 ? std::format("a limit of {} tokens per rank", value) : "no limit of tokens per rank";
    case moe::HeaderField::by_rank:
      return value != 0 ? "by_rank=true" : "by_rank=false";
    case moe::HeaderField::quantization:
      return std::format("quantize={}", name(static_cast<Quantization>(value)));
    default:
      return std::format(
          "{} of {} bytes a token",
          static_cast<moe::HeaderField>(key) == moe::HeaderField::payload_bytes ? "rows" : "scales", value);
  }
}

// Only the first abort's reason is in `report`. moe::ErrorCode documents the meaning of a, b and c.
std::string describe_rank_error(const moe::RankError& rank_error, const moe::Report& report, int expert_count,
                                bool is_first_abort) {
  const auto& [a, b, c] = rank_error.values;
  switch (rank_error.error_code) {
    case ErrorCode::aborted:
      return is_first_abort ? std::format("aborted the round: {}", report.reason.view())
                            : "also aborted the round";
    case ErrorCode::bad_id:
      return "passed " + describe_bad_id(a, b, c, expert_count);
    case ErrorCode::failed_batch:
      return "passed a batch whose dispatch had failed";
    case ErrorCode::unraised_error:
      return "has not raised the error of an earlier graph replay: call check() on every rank";
    case ErrorCode::operation_mismatch:
      return std::format("called {} instead", name(static_cast<Operation>(a)));
    case ErrorCode::argument_mismatch:
      return std::format("passed {}, but this rank passed {}", describe_argument(c, a),
                         describe_argument(c, b));
    case ErrorCode::stride_exceeded:
      return std::format("would receive {} rows for expert {}, but stride is {}", b, a, c);
    case ErrorCode::capacity_exceeded:
      return std::format("would receive {} rows with padding, but {} is {}", a,
                         c != 0          ? "static_rows"
                         : b == kMaxRows ? "the limit"
                                         : "capacity",
                         b);
    default:
      return std::format(
          "would receive {} rows in {} bytes, but only {} are free: hold fewer batches, or raise pool_bytes "
          "or the job's memory limit",
          a, b, c);
  }
}

}  // namespace

void throw_round_error(const moe::Report& report, std::span<const moe::RankError> rank_errors, int rank,
                       int expert_count) {
  const std::string prefix = std::format("{} in round {} failed: ", name(report.operation), report.epoch);
  if (rank_errors[rank].error_code == ErrorCode::bad_id ||
      rank_errors[rank].error_code == ErrorCode::failed_batch) {
    throw std::invalid_argument(std::format(
        "{}rank {} {}", prefix, rank, describe_rank_error(rank_errors[rank], report, expert_count, true)));
  }

  std::vector<int> ranks;
  std::vector<std::string> clauses;
  bool has_seen_abort = false;
  bool only_option_mismatches = true;
  for (int peer = 0; peer < std::ssize(rank_errors); ++peer) {
    const ErrorCode error_code = rank_errors[peer].error_code;
    if (error_code == ErrorCode::none) continue;
    ranks.push_back(peer);
    clauses.push_back(std::format(
        "rank {} {}", peer, describe_rank_error(rank_errors[peer], report, expert_count, !has_seen_abort)));
    has_seen_abort |= error_code == ErrorCode::aborted;
    only_option_mismatches &=
        error_code == ErrorCode::argument_mismatch &&
        static_cast<moe::HeaderField>(rank_errors[peer].values[2]) != moe::HeaderField::batch;
  }
  const std::string message = join_clauses(clauses);
  if (only_option_mismatches) throw std::invalid_argument(prefix + message);
  throw PeerError(prefix + message, ranks);
}

}  // namespace tokenferry::internal
