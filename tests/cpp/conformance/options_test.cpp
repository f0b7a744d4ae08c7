// The dispatch options that control the row layout, and the combine options that control the sum.

#include "support/random_jobs.hpp"
#include "support/small_exchange.hpp"

namespace tokenferry::test {
namespace {

using Bytes = std::vector<uint8_t>;

unsigned get_seed_count() { return get_test_device().is_cuda() ? 16 : 48; }

// Runs `body(exchange, job, rank, random)` on every rank. Each rank has its own generator, transfer mode and
// SM count.
template <class Body>
void run_random_job(unsigned seed, bool invariant, Body body) {
  RandomGenerator random(seed);
  const int ranks = 1 + static_cast<int>(seed % 8);
  const int experts = random.choose({1, 7, 8, 30});
  Job job{ranks,
          experts,
          random.choose({1, 33, 264, 648}),
          random.choose({1, 3, 8}),
          1,
          static_cast<Precision>(random.next_int(3)),
          make_default_owners(experts, ranks),
          {}};
  generate_tokens(job, 9, random);
  run_ranks(ranks, [&](const Group& group) {
    SCOPED_TRACE(testing::Message() << "seed " << seed << ", rank " << group.rank());
    RandomGenerator rank_random(seed * 100 + group.rank());
    ExchangeOptions options =
        on_test_device({experts, job.hidden, job.topk, 9, static_cast<DType>(job.precision)});
    options.invariant = invariant;
    options.way = rank_random.choose({Way::staged, Way::direct});
    options.sms = rank_random.choose({0, 1});
    Exchange exchange(group, options);
    body(exchange, job, group.rank(), rank_random);
  });
}

Array upload_rows(const Job& job, const Floats& elements, int element_offset = 0) {
  return upload({encode_floats(job.precision, elements).data(), static_cast<DType>(job.precision),
                 std::ssize(elements) / job.hidden, job.hidden},
                element_offset);
}

int get_max_rows_per_expert(const Job& job) {
  Ints rows(job.experts);
  for (const Tokens& tokens : job.tokens) {
    for (const int64_t id : tokens.ids) rows[std::max<int64_t>(id, 0)] += id >= 0 ? 1 : 0;
  }
  return std::max(std::ranges::max(rows), 1);
}

// Returns the valid rows of a strided array, concatenated.
template <class T>
std::vector<T> remove_padding(const std::vector<T>& strided, const Ints& counts, int64_t stride,
                              int64_t width) {
  std::vector<T> rows;
  for (int64_t i = 0; i < std::ssize(counts); ++i)
    rows.insert(rows.end(), strided.begin() + i * stride * width,
                strided.begin() + (i * stride + counts[i]) * width);
  return rows;
}

// Returns the float32 scales of the valid rows in row-major order, for any `layout`.
Bytes get_row_major_scales(const Array& scales, ScaleLayout layout, const Ints& counts, int64_t stride,
                           int64_t blocks) {
  if (layout == ScaleLayout::rows)
    return remove_padding(to_host<uint8_t>(scales), counts, stride, 4 * blocks);
  const std::vector<uint32_t> words = to_host<uint32_t>(scales);
  const int64_t per_word = layout == ScaleLayout::ue8m0 ? 4 : 1;
  const int64_t columns = (blocks + per_word - 1) / per_word;
  EXPECT_EQ(scales.rows(), std::ssize(counts) * columns);
  Bytes bytes;
  for (int64_t i = 0; i < std::ssize(counts); ++i) {
    for (int64_t index = 0; index < counts[i] * blocks; ++index) {
      const int64_t block = index % blocks;
      uint32_t word = words.at((i * columns + block / per_word) * stride + index / blocks);
      if (per_word == 4) word = (word >> 8 * (block % 4) & 0xff) << 23;
      for (int shift = 0; shift < 32; shift += 8) bytes.push_back(word >> shift & 0xff);
    }
  }
  return bytes;
}

TEST(Options, AStrideGivesEachExpertItsOwnRows) {
  for (unsigned seed = 0; seed < get_seed_count(); ++seed) {
    run_random_job(
        seed, seed % 3 == 0, [&](Exchange& exchange, const Job& job, int rank, RandomGenerator& random) {
          const ExpectedDispatch expected = compute_expected_dispatch(job, rank);
          const Ints& counts = expected.tokens_per_expert;
          const int64_t stride = get_max_rows_per_expert(job) + seed % 2;
          const Array x = upload_rows(job, job.tokens[rank].x);
          const Array ids = to_device(job.tokens[rank].ids, job.topk);
          for (const Packing packing : {Packing::none, Packing::fp8, Packing::fp8_pow2}) {
            const DispatchOptions call_options{.quantize = static_cast<Quantization>(packing),
                                               .stride = stride,
                                               .scale_layout = static_cast<ScaleLayout>(
                                                   random.next_int(std::max(static_cast<int>(packing), 1)))};
            const auto dispatch_and_get_unfilled = [&] {
              const Pending<Batch> pending = exchange.dispatch_async(x, ids, {}, call_options);
              Batch unfilled_batch = pending.unfilled();
              pending.wait();
              return unfilled_batch;
            };
            const Batch batch = random.next_int(2) == 0 ? exchange.dispatch(x, ids, {}, call_options)
                                                        : dispatch_and_get_unfilled();
            ASSERT_EQ(batch.rows.rows(), std::ssize(counts) * stride);
            EXPECT_EQ(to_host(batch.tokens_per_expert), counts);
            EXPECT_EQ(remove_padding(to_host(batch.sources), counts, stride, 3), expected.sources);
            const PackedRows rows = compute_expected_rows(job, expected, packing);
            EXPECT_TRUE(remove_padding(to_host<uint8_t>(batch.rows), counts, stride,
                                       job.hidden * element_bytes(batch.rows.dtype())) == rows.payload);
            if (batch.scales) {
              EXPECT_TRUE(get_row_major_scales(*batch.scales, call_options.scale_layout, counts, stride,
                                               (job.hidden + 127) / 128) == rows.scales);
            }
          }
        });
  }
}

TEST(Options, RankEndsCountEachTokenOncePerRank) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    run_random_job(seed, false, [&](Exchange& exchange, const Job& job, int rank, RandomGenerator&) {
      Ints expected, sums(job.ranks);
      for (const Tokens& tokens : job.tokens) {
        for (int index = 0; index < tokens.count * job.ranks; ++index) {
          sums[index % job.ranks] +=
              std::ranges::any_of(
                  std::span(tokens.ids).subspan(size_t{1} * (index / job.ranks) * job.topk, job.topk),
                  [&](int64_t id) { return id >= 0 && job.owners[id] == index % job.ranks; })
                  ? 1
                  : 0;
        }
        expected.insert(expected.end(), sums.begin(), sums.end());
      }
      const Batch batch =
          exchange.dispatch(upload_rows(job, job.tokens[rank].x), to_device(job.tokens[rank].ids, job.topk),
                            {}, {.expand = seed % 2 == 0});
      EXPECT_EQ(to_host(batch.rank_ends), expected);
    });
  }
}

// The output of the expert in `slot` for element `h` of `token`.
float compute_expert_output(const Job& job, int rank, int token, int slot, int h) {
  return round_to_precision(job.precision,
                            job.tokens[rank].x[token * job.hidden + h] * (0.37F + static_cast<float>(slot)));
}

struct SumTerms {
  Floats weights;  // empty means all ones
  std::vector<Floats> biases;
  bool by_rank;
};

Floats compute_expected_sum(const Job& job, int rank, const SumTerms& terms) {
  const Tokens& tokens = job.tokens[rank];
  Floats sums;
  for (int index = 0; index < tokens.count * job.hidden; ++index) {
    const int token = index / job.hidden;
    const auto get_owner = [&](int slot) {
      const int64_t id = tokens.ids[token * job.topk + slot];
      return id < 0 ? -1 : job.owners[id];
    };
    Floats by_rank(job.ranks);
    float sum = 0;
    for (const Floats& bias : terms.biases) sum += bias[index];
    for (int slot = 0; slot < job.topk; ++slot) {
      if (get_owner(slot) < 0) continue;
      float& accumulator = terms.by_rank ? by_rank[get_owner(slot)] : sum;
      accumulator = std::fma(compute_expert_output(job, rank, token, slot, index % job.hidden),
                             terms.weights.empty() ? 1 : terms.weights[token * job.topk + slot], accumulator);
      bool is_last_slot = terms.by_rank;
      for (int later_slot = slot + 1; later_slot < job.topk; ++later_slot)
        is_last_slot &= get_owner(later_slot) != get_owner(slot);
      if (is_last_slot) sum += round_to_precision(job.precision, accumulator);
    }
    sums.push_back(round_to_precision(job.precision, sum));
  }
  return sums;
}

// Unused rows are NaN, so the test fails if combine reads them.
Floats run_experts(const Job& job, const Batch& batch, int64_t stride) {
  const Ints counts = to_host(batch.tokens_per_expert);
  const Ints sources = to_host(batch.sources);
  Floats y(batch.rows.rows() * job.hidden, NAN);
  for (int64_t row = 0; row < batch.rows.rows(); ++row) {
    if (stride > 0 && row % stride >= counts[row / stride]) continue;
    for (int h = 0; h < job.hidden; ++h)
      y[row * job.hidden + h] =
          compute_expert_output(job, sources[3 * row], sources[3 * row + 1], sources[3 * row + 2], h);
  }
  return y;
}

void check_sum(Exchange& exchange, const Job& job, int rank, RandomGenerator& random, int64_t stride,
               bool by_rank) {
  const Tokens& tokens = job.tokens[rank];
  const Batch batch =
      exchange.dispatch(upload_rows(job, tokens.x), to_device(tokens.ids, job.topk), {}, {.stride = stride});
  const Floats output = run_experts(job, batch, stride);
  const Array y = random.next_int(2) == 0 ? upload_rows(job, output) : batch.rows;
  copy_to_device(y, encode_floats(job.precision, output));

  const bool is_async = random.next_int(3) == 0;
  SumTerms terms{{}, {}, by_rank};
  CombineOptions call_options{.by_rank = by_rank};
  std::vector<Array> argument_arrays;
  for (std::optional<View>& bias : call_options.bias) {
    if (is_async || random.next_int(2) == 0) continue;
    Floats& elements = terms.biases.emplace_back(tokens.x.size());
    for (float& element : elements) element = round_to_precision(job.precision, random.next_float());
    bias = argument_arrays.emplace_back(upload_rows(job, elements, random.next_int(2)));
  }
  if (!by_rank && random.next_int(4) > 0) {
    for (const int64_t id : tokens.ids) terms.weights.push_back(id < 0 ? NAN : random.next_float());
    call_options.topk_weights = argument_arrays.emplace_back(to_device(terms.weights, job.topk));
  }
  const Array out = upload_rows(job, tokens.x, random.next_int(2));
  if (random.next_int(2) == 0) call_options.out = out;

  const auto combine_and_overwrite_arguments = [&] {
    const Pending<Array> pending = exchange.combine_async(y, batch, call_options);
    for (const Array& array : argument_arrays) copy_to_device(array, Bytes(array.bytes(), 0x7e));
    return pending.wait();
  };
  const Array sum = is_async ? combine_and_overwrite_arguments() : exchange.combine(y, batch, call_options);
  EXPECT_TRUE(to_host<uint8_t>(call_options.out ? out : sum) ==
              encode_floats(job.precision, compute_expected_sum(job, rank, terms)));
}

TEST(Options, WeightsBiasesAndOutKeepTheOrderOfSummation) {
  for (unsigned seed = 0; seed < get_seed_count(); ++seed) {
    run_random_job(seed, true, [&](Exchange& exchange, const Job& job, int rank, RandomGenerator& random) {
      for (const int stride : {0, get_max_rows_per_expert(job)})
        check_sum(exchange, job, rank, random, stride, false);
    });
  }
}

TEST(Options, ByRankAddsEachPartialSumAtItsLastSlot) {
  for (unsigned seed = 0; seed < get_seed_count(); ++seed) {
    run_random_job(seed, seed % 3 == 0,
                   [&](Exchange& exchange, const Job& job, int rank, RandomGenerator& random) {
                     for (int round = 0; round < 2; ++round) check_sum(exchange, job, rank, random, 0, true);
                   });
  }
}

TEST(Options, UnusedRowsOfAStrideAreNotWritten) {
  run_ranks(2, [](const Group& group) {
    Exchange exchange(group,
                      SmallExchange::make_options(group, Way::direct));  // the pool reuses the same memory
    const SmallExchange fixture(group);
    const auto dispatch = [&] {
      return exchange.dispatch(to_device(fixture.x, 2), to_device(fixture.ids, 2), {}, {.stride = 6});
    };
    copy_to_device(dispatch().rows, Floats(12, 9));
    EXPECT_THAT(to_host<float>(dispatch().rows), ElementsAre(1, 1, 1, 1, 2, 2, 2, 2, 9, 9, 9, 9));
  });
}

TEST(Options, InvalidOptionsThrowOnAllRanks) {
  run_ranks(2, [](const Group& group) {
    Exchange exchange(group, SmallExchange::make_options(group));
    const SmallExchange fixture(group);
    const Array x = to_device(fixture.x, 2);
    const Array ids = to_device(fixture.ids, 2);
    const auto dispatch = [&](const DispatchOptions& call_options) {
      Batch batch = exchange.dispatch(x, ids, {}, call_options);
      exchange.check();
      return batch;
    };
    expect_that([&] { dispatch({.stride = 3}); },
                throws_peer_error({0, 1}, "4 rows for expert 1, but stride is 3"));
    expect_that([&] { dispatch({.stride = 4 + group.rank()}); }, throws_message("stride=5"));
    expect_that([&] { dispatch({.static_rows = 4 - group.rank()}); },
                throws_peer_error({1}, "but static_rows is 3"));
    expect_that([&] { dispatch({.align = 2, .stride = 4}); }, throws_message("align 1"));
    expect_that(
        [&] { dispatch({.quantize = Quantization::fp8, .stride = 4, .scale_layout = ScaleLayout::ue8m0}); },
        throws_message("fp8_pow2"));
    const Pending<Batch> pending = fixture.dispatch_async(exchange);
    expect_that([&] { pending.unfilled(); }, throws_message("requires a static batch"));

    const Batch batch = dispatch({.static_rows = 5});
    EXPECT_THAT(to_host<float>(batch.weights), ElementsAre(1, 1, 1, 1, 0));
    const auto combine = [&](const CombineOptions& call_options) {
      exchange.combine(batch.rows, batch, call_options);
      exchange.check();
    };
    expect_that([&] { combine({.topk_weights = x}); },
                throws_message("requires invariant=true, expand=true and by_rank=false"));
    expect_that([&] { combine({.bias = {batch.rows}}); }, throws_message("bias has shape (5, 2)"));
    expect_that([&] { combine({.bias = {x}, .out = x}); }, throws_message("out shares memory"));
    expect_that([&] { combine({.by_rank = group.rank() == 0}); }, throws_message("by_rank=true"));
    expect_that([&] { exchange.combine_async(batch.rows, batch, {.bias = {x}}); },
                throws_message("takes none"));
    fixture.expect_round_works(exchange);
  });
}

}  // namespace
}  // namespace tokenferry::test
