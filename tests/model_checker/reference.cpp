// Deterministic routing and row contents for the model checker.
#include "reference.hpp"

#include <numeric>

#include "memory_snapshot.hpp"

namespace model_checker {
namespace {

using Row = std::array<float, kHidden>;

uint64_t hash_pair(uint64_t seed, int round, Pair pair) {
  return hash_combine(hash_combine(hash_combine(hash_combine(seed, round), pair.rank), pair.token),
                      pair.slot);
}

// The last element is a hash, so that sums of different rows differ.
Row make_row(int round, Pair pair) {
  return {static_cast<float>(round), static_cast<float>(pair.rank + 1),
          static_cast<float>((pair.token + 1) * 10 + pair.slot + 1),
          static_cast<float>(hash_pair(0, round, pair) % 2000 + 1)};
}

Row make_token_row(int round, int rank, int token) { return make_row(round, {rank, token, -1}); }

float get_weight(Pair pair) { return static_cast<float>((1 << pair.slot) + pair.token); }

void append_row(Floats& elements, const Row& row) { elements.insert(elements.end(), row.begin(), row.end()); }

template <class Visit>
void for_each_pair(int rank, int token_count, Visit visit) {
  for (int token = 0; token < token_count; ++token) {
    for (int slot = 0; slot < kTopk; ++slot) visit(Pair{rank, token, slot});
  }
}

}  // namespace

int Reference::get_token_count(int rank) const {
  if (contains_rank(scenario_->empty_ranks, rank)) return 0;
  return kMaxTokens - static_cast<int>(hash_pair(scenario_->seed, round_, {rank, -1, -1}) % 2);
}

// Each round shifts every pair by one expert, so that each receive buffer slot has a different writer in
// successive rounds.
int Reference::get_expert(Pair pair) const {
  return static_cast<int>((hash_pair(scenario_->seed, 0, pair) + round_) %
                          (scenario_->ranks * kLocalExperts + 1)) -
         1;
}

bool Reference::is_routed_to(Pair pair, RankSet owners) const {
  return get_expert(pair) >= 0 && contains_rank(owners, get_expert(pair) / kLocalExperts);
}

std::vector<int32_t> Reference::get_ids(int rank) const {
  std::vector<int32_t> expert_ids;
  for_each_pair(rank, get_token_count(rank), [&](Pair pair) { expert_ids.push_back(get_expert(pair)); });
  return expert_ids;
}

Floats Reference::get_weights(int rank) const {
  Floats elements;
  for_each_pair(rank, get_token_count(rank), [&](Pair pair) { elements.push_back(get_weight(pair)); });
  return elements;
}

Floats Reference::get_routed_weights(int rank, RankSet owners) const {
  Floats elements;
  for_each_pair(rank, get_token_count(rank),
                [&](Pair pair) { elements.push_back(is_routed_to(pair, owners) ? get_weight(pair) : 0); });
  return elements;
}

Floats Reference::get_x(int rank, int round) const {
  Floats elements;
  for (int token = 0; token < get_token_count(rank); ++token)
    append_row(elements, make_token_row(round, rank, token));
  return elements;
}

std::vector<Pair> Reference::get_recv_pairs(int owner, RankSet senders) const {
  std::vector<Pair> pairs;
  for (int local = 0; local < kLocalExperts; ++local) {
    for (int rank = 0; rank < scenario_->ranks; ++rank) {
      for_each_pair(rank, contains_rank(senders, rank) ? get_token_count(rank) : 0, [&](Pair pair) {
        if (get_expert(pair) == owner * kLocalExperts + local) pairs.push_back(pair);
      });
    }
  }
  return pairs;
}

Floats Reference::get_rows(const std::vector<Pair>& pairs, int round, RankSet senders) {
  Floats elements;
  for (const Pair& pair : pairs)
    append_row(elements,
               contains_rank(senders, pair.rank) ? make_token_row(round, pair.rank, pair.token) : Row{});
  return elements;
}

Floats Reference::get_y(const std::vector<Pair>& pairs, int round) {
  Floats elements;
  for (const Pair& pair : pairs) append_row(elements, make_row(round, pair));
  return elements;
}

Floats Reference::get_weights(const std::vector<Pair>& pairs) {
  Floats elements;
  for (const Pair& pair : pairs) elements.push_back(get_weight(pair));
  return elements;
}

std::vector<int32_t> Reference::get_recv_counts(int owner, RankSet senders) const {
  std::vector<int32_t> prefix_sums(static_cast<size_t>(kLocalExperts) * scenario_->ranks);
  for (const Pair& pair : get_recv_pairs(owner, senders))
    ++prefix_sums[get_expert(pair) % kLocalExperts * scenario_->ranks + pair.rank];
  std::partial_sum(prefix_sums.begin(), prefix_sums.end(), prefix_sums.begin());
  return prefix_sums;
}

std::vector<uint8_t> Reference::get_incomplete_flags(int rank, RankSet owners) const {
  std::vector<uint8_t> flags(get_token_count(rank));
  for_each_pair(rank, get_token_count(rank),
                [&](Pair pair) { flags[pair.token] |= is_routed_to(pair, ~owners) ? 1 : 0; });
  return flags;
}

Floats Reference::get_sums(int rank, int round, bool weighted, RankSet owners) const {
  Floats elements(static_cast<size_t>(get_token_count(rank)) * kHidden);
  for_each_pair(rank, get_token_count(rank), [&](Pair pair) {
    if (!is_routed_to(pair, owners)) return;
    const Row row = make_row(round, pair);
    for (int i = 0; i < kHidden; ++i)
      elements[pair.token * kHidden + i] += (weighted ? get_weight(pair) : 1) * row[i];
  });
  return elements;
}

}  // namespace model_checker
