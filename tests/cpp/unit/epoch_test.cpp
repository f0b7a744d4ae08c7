// Tests that rounds stay correct when the epoch outgrows any narrower integer field.
#include "exchange/round_scheduler.hpp"
#include "support/small_exchange.hpp"

namespace tokenferry::test {
namespace {

TEST(Epochs, RoundsSucceedAcrossPowerOfTwoBoundaries) {
  run_ranks(2, [](const Group& group) {
    internal::RoundScheduler scheduler(group, SmallExchange::make_options(group, Way::direct));
    internal::ExchangeImpl& impl = scheduler.get_impl();
    const auto run_round = [&](auto prepared) {
      return scheduler
          .run_blocking_round(nullptr, /*round_flags=*/0, [&] { return std::array{std::move(prepared)}; })[0]
          .result;
    };
    const moe::Context& context = impl.backend().context();
    for (const int bit_count : {16, 17, 18, 23, 24, 31, 32}) {
      moe::RoundCounters& counters = *context.peers.local(context.round_counters);
      counters.started_epoch = counters.received_epoch = (uint64_t{1} << bit_count) - 3;
      for (int round = 0; round < 50; ++round) {
        const SmallExchange inputs(group, static_cast<float>(round));
        const Batch batch = run_round(impl.prepare_dispatch(view(inputs.x, 2), view(inputs.ids, 2), {}, {}));
        ASSERT_EQ(to_host<float>(run_round(impl.prepare_combine(batch.rows, batch, {}))),
                  inputs.get_expected_output());
      }
    }
  });
}

}  // namespace
}  // namespace tokenferry::test
