// Runs and verifies the randomized dispatch and combine calls of one rank.
#include "workload.hpp"

#include "assertions.hpp"

namespace tokenferry::stress {
namespace {

constexpr float kPoison = -7;  // pattern values are never negative

}  // namespace

Workload::Workload(const Group& group, const TestPattern& pattern, const ExchangeOptions& options,
                   CallMode call_mode, std::function<void()> before_call)
    : rank_(group.rank()),
      pattern_(pattern),
      call_mode_(call_mode),
      before_call_(std::move(before_call)),
      random_(pattern.hash_seed(-1, rank_)),
      exchange_(std::make_unique<Exchange>(group, options)) {}

void Workload::run_step() {
  // Some results are retained through this step, which must not modify them.
  verify_retained_results();
  for (const size_t retained_count = random_.next_int(3); retained_batches_.size() > retained_count;)
    retained_batches_.pop_front();

  const int count = 1 + static_cast<int>(pattern_.hash_seed(-2, step_count_) % 2);
  for (int i = 0; i < count; ++i, ++batch_count_)
    retained_batches_.push_back({batch_count_, pattern_.make_input(batch_count_, rank_)});
  for (const auto start : {&Workload::dispatch, &Workload::combine}) {
    std::vector<std::function<void()>> waits;
    for (auto batch_state = retained_batches_.end() - count; batch_state != retained_batches_.end();
         ++batch_state)
      waits.push_back((this->*start)(*batch_state));
    if (random_.next_int(2) == 0) std::ranges::reverse(waits);
    for (const auto& wait : waits) wait();
  }
  masked_ranks_ = exchange_->masked_ranks();
  ++step_count_;
}

void Workload::verify_retained_results() const {
  for (const BatchState& batch_state : retained_batches_)
    assert_no_mismatch(pattern_.find_output_mismatch(batch_state.batch_index, rank_, batch_state.batch,
                                                     batch_state.out, batch_state.lost_ranks));
}

// Returns the ranks whose contribution is absent from a result, or throws if no set of ranks matches. Any
// rank masked during this step may still have contributed.
std::vector<int> Workload::verify_result(
    const std::function<std::string(std::span<const int> lost_ranks)>& find_mismatch) {
  const std::string mismatch = find_mismatch(masked_ranks_);
  if (mismatch.empty()) return masked_ranks_;
  std::vector<int> newly_masked;
  std::ranges::set_difference(exchange_->masked_ranks(), masked_ranks_, std::back_inserter(newly_masked));
  for (unsigned subset = 1; subset < 1U << newly_masked.size(); ++subset) {
    std::vector<int> lost_ranks = masked_ranks_;
    for (size_t i = 0; i < newly_masked.size(); ++i) {
      if ((subset >> i & 1) != 0) lost_ranks.push_back(newly_masked[i]);
    }
    if (find_mismatch(lost_ranks).empty()) return lost_ranks;
  }
  throw std::logic_error(mismatch);
}

bool Workload::choose_async() {
  return call_mode_ == CallMode::mixed ? random_.next_int(2) == 0 : call_mode_ != CallMode::synchronous;
}

std::function<void()> Workload::dispatch(BatchState& batch_state) {
  const View x = view(batch_state.input.x, pattern_.hidden);
  const View ids = view(batch_state.input.ids, pattern_.topk);
  const View weights = view(batch_state.input.weights, pattern_.topk);
  const auto store_result = [this, &batch_state](Batch batch) {
    batch_state.batch = std::move(batch);
    verify_result([&](auto lost_ranks) {
      return pattern_.find_batch_mismatch(batch_state.batch_index, rank_, batch_state.batch, lost_ranks);
    });
  };
  before_call_();
  if (!choose_async()) {
    store_result(exchange_->dispatch(x, ids, weights));
    return [] {};
  }
  const Pending<Batch> pending = exchange_->dispatch_async(x, ids, weights);
  std::ranges::fill(batch_state.input.x, kPoison);
  return [=, this] {
    before_call_();
    store_result(pending.wait());
  };
}

// Unless it is external, `y` is in the heap, so peers can read it in place.
View Workload::run_experts(BatchState& batch_state) {
  enum class OutputLocation { batch_rows, empty_like, external };
  const auto location = static_cast<OutputLocation>(random_.next_int(3));
  if (location == OutputLocation::external) {
    batch_state.external_y.resize(batch_state.batch.rows.values<float>().size());
    pattern_.run_experts(rank_, batch_state.batch, batch_state.external_y);
    return view(batch_state.external_y, pattern_.hidden);
  }
  batch_state.y = location == OutputLocation::batch_rows ? batch_state.batch.rows
                                                         : exchange_->empty_like(batch_state.batch);
  pattern_.run_experts(rank_, batch_state.batch, batch_state.y.values<float>());
  return batch_state.y;
}

std::function<void()> Workload::combine(BatchState& batch_state) {
  const View y = run_experts(batch_state);
  const auto poison_y = [&] {
    std::ranges::fill(batch_state.external_y, kPoison);
    std::ranges::fill(batch_state.y.values<float>(), kPoison);
  };
  const auto store_result = [this, &batch_state](Array out) {
    batch_state.out = std::move(out);
    batch_state.lost_ranks = verify_result([&](auto lost_ranks) {
      return pattern_.find_output_mismatch(batch_state.batch_index, rank_, batch_state.batch, batch_state.out,
                                           lost_ranks);
    });
  };
  before_call_();
  if (!choose_async()) {
    Array out = exchange_->combine(y, batch_state.batch);
    poison_y();
    store_result(std::move(out));
    return [] {};
  }
  const Pending<Array> pending = exchange_->combine_async(y, batch_state.batch);
  poison_y();
  return [=, this] {
    before_call_();
    store_result(pending.wait());
  };
}

std::array<std::span<float>, 5> Workload::BatchState::get_buffers() {
  return {input.x, batch.rows.values<float>(), external_y, y.values<float>(), out.values<float>()};
}

void Workload::poison_buffers() {
  for (BatchState& batch_state : retained_batches_) {
    for (const std::span<float> buffer : batch_state.get_buffers()) std::ranges::fill(buffer, kPoison);
  }
}

void Workload::assert_poison_intact() {
  for (BatchState& batch_state : retained_batches_) {
    for (const std::span<float> buffer : batch_state.get_buffers()) {
      assert_true(std::ranges::count(buffer, kPoison) == std::ssize(buffer),
                  "an array of batch {} was modified after the error", batch_state.batch_index);
    }
  }
}

}  // namespace tokenferry::stress
