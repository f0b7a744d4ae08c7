// Edge cases of quantization, route reuse and the capacity limit.
#include <algorithm>
#include <cmath>

#include "support/reference.hpp"
#include "support/small_exchange.hpp"

namespace tokenferry::test {
namespace {

using Bytes = std::vector<uint8_t>;

class QuantizeAndCapacity : public testing::TestWithParam<Way> {};

TEST_P(QuantizeAndCapacity, ExtremeValuesStayFiniteAndNanStaysInItsRow) {
  for (const int hidden : {200, 256}) {
    Floats x;
    for (const float value : {0.0F, 6.3e-38F, 0x1.fep127F, 1.0F, -0x1.fep127F, 3.0F, 0.5F})
      x.insert(x.end(), hidden, round_to_precision(Precision::bfloat16, value));
    x[3 * hidden + 5] = NAN;
    x[5 * hidden + 130] = -INFINITY;
    run_ranks(2, [&](const Group& group) {
      Exchange exchange(group, on_test_device({2, hidden, 1, 7, DType::bfloat16, {}, false, 0, GetParam()}));
      const Array rows = upload({encode_floats(Precision::bfloat16, x).data(), DType::bfloat16, 7, hidden});
      for (const Packing packing : {Packing::int8, Packing::fp8, Packing::fp8_pow2}) {
        const Batch batch = exchange.dispatch(rows, to_device(Ints(7, 1 - group.rank()), 1), {},
                                              {.quantize = static_cast<Quantization>(packing)});
        const Array scales = batch.scales.value_or(Array());
        const PackedRows expected = pack_rows(packing, Precision::bfloat16, x, hidden);
        EXPECT_EQ(to_host<uint8_t>(batch.rows), expected.payload);
        EXPECT_EQ(to_host<uint8_t>(scales), expected.scales);

        const Array y = exchange.empty_like(batch);
        dequantize(batch.rows, scales, y);
        const Floats dequantized = decode_floats(Precision::bfloat16, to_host<uint8_t>(y).data(), x.size());
        for (int i = 0; i < 7 * hidden; ++i) {
          const bool expect_nan = (i / hidden == 3 && (packing == Packing::int8 || i % hidden < 128)) ||
                                  (i / hidden == 5 && (packing == Packing::int8 || i % hidden >= 128));
          ASSERT_TRUE(expect_nan ? std::isnan(dequantized[i])
                                 : std::fabs(dequantized[i] - x[i]) <= std::fabs(x[i]) / 64 + 1e-37F)
              << i;
        }
      }
    });
  }
}

TEST_P(QuantizeAndCapacity, QuantizedPaddingIsZeroInReusedMemory) {
  run_ranks(1, [](const Group& group) {
    Exchange exchange(group, on_test_device({1, 130, 1, 3, DType::float32, {}, false, 0, GetParam()}));
    const auto dispatch = [&] {
      return exchange.dispatch(to_device(Floats(390, 448), 130), to_device(Ints(3), 1), {},
                               {.align = 128, .quantize = Quantization::fp8});
    };
    for (int repeat = 0; repeat < 2; ++repeat) {
      const Batch batch = dispatch();
      const Array scales = batch.scales.value_or(Array());
      Bytes rows(size_t{128} * 130);
      std::fill_n(rows.begin(), 390, 0x7e);
      Floats ones(6, 1);
      ones.resize(256);
      EXPECT_EQ(to_host<uint8_t>(batch.rows), rows);
      EXPECT_EQ(to_host<float>(scales), ones);
      for (const Array& array : {batch.rows, scales}) copy_to_device(array, Bytes(array.bytes(), 0xff));
    }
  });
}

TEST_P(QuantizeAndCapacity, RanksMustUseTheSamePayloadFormat) {
  run_ranks(2, [](const Group& group) {
    Exchange exchange(group, SmallExchange::make_options(group, GetParam()));
    const SmallExchange fixture(group);
    const bool is_rank_0 = group.rank() == 0;
    const auto dispatch = [&](const Payload& x, const DispatchOptions& options) {
      exchange.dispatch(x, to_device(fixture.ids, 2), {}, options);
    };
    const Array x = to_device(fixture.x, 2);
    expect_that([&] { dispatch(x, {.quantize = is_rank_0 ? Quantization::fp8 : Quantization::int8}); },
                throws_message("quantize=fp8"));
    expect_that([&] { dispatch(x, {.expand = is_rank_0}); }, throws_message("expand=false"));
    expect_that([&] { dispatch({x, to_device(Bytes(is_rank_0 ? 2 : 4), is_rank_0 ? 1 : 2)}, {}); },
                throws_message("scales of 2 bytes a token"));
    expect_that([&] { dispatch({to_device(Bytes(80), 40), x}, {}); }, throws_message("but the limit is 32"));
    expect_that([&] { dispatch({x, x}, {.quantize = Quantization::int8}); },
                throws_message("has scales already"));
    expect_that([&] { dispatch(x, {.align = 2, .expand = false}); }, throws_message("have no padding"));

    const Batch batches[] = {fixture.dispatch(exchange), fixture.dispatch(exchange)};
    expect_that([&] { exchange.redispatch(to_device(Floats(6), 2), batches[0]); },
                throws_message("x has shape (3, 2)"));
    expect_that(
        [&] {
          exchange.redispatch(x, batches[group.rank()]);
          exchange.check();
        },
        throws_peer_error({1 - group.rank()}, "passed the batch of round"));
    fixture.expect_round_works(exchange);
  });
}

TEST_P(QuantizeAndCapacity, ARouteDoesNotKeepItsRowsAlive) {
  run_ranks(2, [](const Group& group) {
    ExchangeOptions options = on_test_device({2, 4096, 1, 8, DType::float32, {}, false, 0, GetParam()});
    options.pool_bytes = plan_memory(2, options).batch_bytes;
    Exchange exchange(group, options);
    const Floats x(size_t{8} * 4096, 3);
    std::vector<Batch> routes;
    routes.reserve(20);
    for (int layer = 0; layer < 20; ++layer)
      routes.push_back(exchange.dispatch(to_device(x, 4096), to_device(Ints(8), 1)).route());
    for (const Batch& route : routes)
      EXPECT_EQ(to_host<float>(exchange.combine(exchange.redispatch(to_device(x, 4096), route).rows, route)),
                x);
  });
}

TEST_P(QuantizeAndCapacity, ExceedingTheCapacityThrowsOnAllRanksAndWritesNothing) {
  run_ranks(2, [](const Group& group) {
    ExchangeOptions options = on_test_device({2, 64, 1, 8, DType::float32, {}, false, 0, GetParam()});
    if (group.rank() == 1) options.way = Way::direct;  // creates a pool, whose freed memory stays readable
    options.capacity = 8;
    options.pool_bytes = plan_memory(2, options).batch_bytes;
    Exchange exchange(group, options);
    const auto send_to_rank_1 = [&](size_t token_count, float value,
                                    const DispatchOptions& call_options = {}) {
      Batch batch = exchange.dispatch(to_device(Floats(token_count * 64, value), 64),
                                      to_device(Ints(token_count, 1), 1), {}, call_options);
      exchange.check();
      return batch;
    };
    const void* const freed = send_to_rank_1(4, 7).rows.data();
    for (const bool static_shape : {false, true}) {
      expect_that([&] { send_to_rank_1(4 + group.rank(), 9, {.static_shape = static_shape}); },
                  throws_peer_error({1}, "rank 1 would receive 9 rows with padding, but capacity is 8"));
    }
    expect_that([&] { send_to_rank_1(3, 9, {.align = 5}); }, throws_peer_error({1}, "10 rows with padding"));
    Floats guard(size_t{512} * group.rank());
    copy_memory(guard.data(), freed, std::ssize(guard) * 4);
    EXPECT_EQ(guard, Floats(guard.size(), 7));
    group.barrier();
    EXPECT_EQ(send_to_rank_1(1, 2, {.static_shape = true}).rows.rows(), 8);
    EXPECT_EQ(to_host<float>(send_to_rank_1(4, 5).rows), Floats(guard.size(), 5));
  });
}

TEST(MemoryPlans, NeedNoMemoryAndNoGpu) {
  const ExchangeOptions large_options{
      .num_experts = 448, .hidden = 5120, .topk = 8, .max_tokens = 2048, .device = Device::cuda()};
  EXPECT_NEAR(plan_memory(16, large_options).batch_bytes, 2.5 * (1 << 30), 8 << 20);
  EXPECT_LE(plan_memory(8, {.num_experts = 256, .hidden = 7168, .topk = 8, .max_tokens = 128}).total_bytes(),
            240'000'000);
  expect_that([&] { plan_memory(0, large_options); }, throws_message("num_ranks is 0"));
}

INSTANTIATE_TEST_SUITE_P(TransferModes, QuantizeAndCapacity, testing::Values(Way::staged, Way::direct),
                         [](const auto& way) { return way.param == Way::staged ? "staged" : "direct"; });

TEST(StaticBatches, ZeroTheirUnusedRowsOnRequest) {
  for (const int64_t stride : {0, 8}) {
    run_ranks(2, [stride](const Group& group) {
      Exchange exchange(group, SmallExchange::make_options(group, Way::direct));
      SmallExchange(group, NAN, 4).dispatch(exchange);
      const SmallExchange fixture(group, 1, 1);
      const Array x = to_device(fixture.x, 2);
      const Batch batch =
          exchange.dispatch(x, to_device(fixture.ids, 2), {},
                            {.static_rows = 8 - stride, .stride = stride, .zero_unused_rows = true});
      Floats expected{1, 1, 2, 2};
      expected.resize(16);
      EXPECT_EQ(to_host<float>(batch.rows), expected);
      EXPECT_THAT(to_host<float>(batch.weights), ElementsAre(1, 1, 0, 0, 0, 0, 0, 0));
      EXPECT_EQ(to_host(batch.sources).back(), -1);
      SmallExchange(group, NAN, 4).dispatch(exchange);
      EXPECT_EQ(to_host<float>(exchange.redispatch(x, batch, {.zero_unused_rows = true}).rows), expected);
    });
  }
}

}  // namespace
}  // namespace tokenferry::test
