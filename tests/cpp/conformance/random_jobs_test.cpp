// Seeded random jobs against the reference, over every transfer mode, dtype, layout and instruction set.
#include <cmath>
#include <cstring>

#include "support/random_jobs.hpp"
#include "support/ranks.hpp"
#include "support/test_allocator.hpp"

namespace tokenferry::test {
namespace {

using Bytes = std::vector<uint8_t>;

struct Round {
  Job job;
  Packing packing, second_packing;  // second_packing is for redispatch
};

Quantization get_quantization(Packing packing) {
  return packing == Packing::opaque ? Quantization::none : static_cast<Quantization>(packing);
}

// One rank's arguments on the device, with random alignment and id dtype.
struct Arguments {
  Arguments(const Job& job, Packing packing, int rank, RandomGenerator& random)
      : opaque(packing == Packing::opaque) {
    const Tokens& tokens = job.tokens[rank];
    const PackedRows rows = pack_rows(opaque ? packing : Packing::none, job.precision, tokens.x, job.hidden);
    if (opaque) {
      const PackedRows packed_row = pack_rows(packing, job.precision, Floats(job.hidden), job.hidden);
      x = upload({rows.payload.data(), DType::uint8, tokens.count, std::ssize(packed_row.payload)},
                 random.next_int(3));
      scales = upload({rows.scales.data(), DType::uint8, tokens.count, std::ssize(packed_row.scales)},
                      random.next_int(3));
    } else {
      x = upload({rows.payload.data(), static_cast<DType>(job.precision), tokens.count, job.hidden},
                 random.choose({0, 0, 0, 1}));
    }
    ids = random.next_int(2) == 0 ? to_device(tokens.ids, job.topk)
                                  : to_device(Ints(tokens.ids.begin(), tokens.ids.end()), job.topk);
    weights = to_device(tokens.weights.empty() ? Floats(tokens.ids.size(), 1) : tokens.weights, job.topk);
  }

  Payload payload() const { return opaque ? Payload(x, scales) : Payload(x); }
  // An asynchronous call must not read its arguments after it returns.
  void overwrite() const {
    for (const Array& array : {x, scales, ids, weights}) copy_to_device(array, Bytes(array.bytes(), 0x7e));
  }

  bool opaque;
  Array x, scales, ids, weights;
};

// Returns `job` with the same routing and negated tokens.
Job negate_tokens(Job job) {
  for (Tokens& tokens : job.tokens) {
    for (float& value : tokens.x) value = -value;
  }
  return job;
}

void check_rows(const Batch& batch, const Job& job, Packing packing, int rank, bool static_shape) {
  const PackedRows expected = compute_expected_rows(job, compute_expected_dispatch(job, rank), packing);
  const auto download_prefix = [&](const Array& array, const Bytes& expected_bytes) {
    Bytes actual = to_host<uint8_t>(array);
    if (static_shape) actual.resize(std::min(actual.size(), expected_bytes.size()));
    return actual;
  };
  EXPECT_TRUE(download_prefix(batch.rows, expected.payload) == expected.payload);
  ASSERT_EQ(batch.scales.has_value(), packing != Packing::none);
  EXPECT_TRUE(download_prefix(batch.scales.value_or(Array()), expected.scales) == expected.scales);
}

// Returns the experts' output: in a new array outside the heap, in `spare`, or in place in batch.rows.
Array check_batch(const Batch& batch, const Array& spare, const Job& job, Packing packing, int rank,
                  bool static_shape, RandomGenerator& random) {
  check_rows(batch, job, packing, rank, static_shape);
  ExpectedDispatch expected = compute_expected_dispatch(job, rank);
  const int64_t rows = batch.rows.rows();
  if (static_shape) {
    expected.sources.resize(3 * rows, -1);
    expected.weights.resize(job.expand ? rows : rows * job.topk, 0);
    expected.expert_ids.resize(job.expand ? 0 : rows * job.topk, -1);
    expected.expert_output.resize(job.hidden * rows, NAN);
  }
  EXPECT_EQ(to_host(batch.tokens_per_expert), expected.tokens_per_expert);
  EXPECT_TRUE(to_host(batch.sources) == expected.sources);
  EXPECT_TRUE(to_host<float>(batch.weights) == expected.weights);
  EXPECT_TRUE(to_host(batch.expert_ids.value_or(Array())) == expected.expert_ids);
  EXPECT_EQ(to_host(batch.ends.value_or(Array())), expected.ends);

  const Bytes output = encode_floats(job.precision, expected.expert_output);
  const int output_location = random.next_int(3);
  if (output_location == 0)
    return upload({output.data(), spare.dtype(), rows, job.hidden}, random.choose({0, 0, 1}));
  const Array& y = output_location == 1 || packing != Packing::none ? spare : batch.rows;
  copy_to_device(y, output);
  return y;
}

void check_out(const Array& out, const Job& job, int rank, bool invariant) {
  const ExpectedCombine expected = compute_expected_combine(job, rank);
  const Bytes bytes = to_host<uint8_t>(out);
  EXPECT_TRUE(!invariant || bytes == encode_floats(job.precision, expected.invariant));
  const Floats actual = decode_floats(job.precision, bytes.data(), out.rows() * out.columns());
  ASSERT_EQ(actual.size(), expected.invariant.size());
  int mismatch_count = 0;
  for (size_t i = 0; i < actual.size(); ++i)
    mismatch_count += std::fabs(actual[i] - expected.invariant[i]) <= expected.tolerance[i] ? 0 : 1;
  EXPECT_EQ(mismatch_count, 0);
}

Batch copy_route(const Exchange& exchange, const Batch& batch) {
  RouteTables tables = exchange.export_route(batch);
  for (Array* table : {&tables.send_tables, &tables.recv_tables})
    *table = to_device(to_host<uint8_t>(*table), 1);
  return exchange.import_route(tables);
}

// Checks both backward passes, using the tokens as the gradient.
void check_backward(Exchange& exchange, const Batch& batch, const Array& y, const Job& job, int rank,
                    bool invariant, RandomGenerator& random) {
  const ExpectedBackward expected = compute_expected_backward(job, rank);
  const bool with_y = job.expand && random.next_int(4) > 0;
  const Batch route = random.next_int(2) == 0 ? batch : copy_route(exchange, batch);
  const Arguments gradient(job, Packing::none, rank, random);
  const std::optional<Array> saved_y = with_y ? std::optional(y) : std::nullopt;
  const Gradients first = random.next_int(2) == 0
                              ? exchange.combine_backward(gradient.x, saved_y, route)
                              : exchange.combine_backward_async(gradient.x, saved_y, route).wait();
  const Bytes rows = to_host<uint8_t>(first.rows.value_or(Array()));
  Bytes expected_bytes = encode_floats(job.precision, expected.y_gradient);
  expected_bytes.resize(y.bytes());
  EXPECT_TRUE(rows == expected_bytes);
  ASSERT_EQ(first.weights.has_value(), with_y);
  const Floats products = to_host<float>(first.weights.value_or(Array()));
  for (size_t row = 0; row < products.size(); ++row)
    ASSERT_NEAR(products[row], row < expected.products.size() ? expected.products[row] : 0,
                job.hidden * 1e-4);

  // dispatch_backward returns the weights to their source rank, along with the unweighted sum of the rows.
  const bool with_rows = job.align != 2;
  const auto rows_gradient = with_rows ? std::optional<View>(y) : std::nullopt;
  const Gradients second = random.next_int(2) == 0
                               ? exchange.dispatch_backward(rows_gradient, batch.weights, route)
                               : exchange.dispatch_backward_async(rows_gradient, batch.weights, route).wait();
  EXPECT_TRUE(to_host<float>(second.weights.value_or(Array())) == expected.routed_weights);
  ASSERT_EQ(second.rows.has_value(), with_rows);
  Job unweighted_job = job;
  if (job.expand) unweighted_job.tokens[rank].weights.clear();
  if (second.rows) check_out(*second.rows, unweighted_job, rank, invariant);
}

// Each rank randomly chooses its transfer mode, worker count and array layouts, and which calls are
// asynchronous.
void check_on_threads(const std::vector<Round>& rounds, const ExchangeOptions& options, unsigned seed) {
  run_ranks(rounds[0].job.ranks, [&](const Group& group) {
    const int rank = group.rank();
    SCOPED_TRACE(testing::Message() << "seed " << seed << ", rank " << rank);
    RandomGenerator random(seed * 100 + rank);
    ExchangeOptions rank_options = options;
    rank_options.way = random.choose({Way::automatic, Way::staged, options.way});
    if (options.allocator) rank_options.allocator = std::make_shared<TestAllocator>();
    rank_options.workers = random.choose({1, 3});
    rank_options.sms = random.choose({0, 1, 3});
    Exchange exchange(group, rank_options);
    std::vector<int64_t> rows_per_expert(options.num_experts);
    const auto overwrite_and_wait = [](const auto& pending, const auto& overwrite) {
      overwrite();
      return pending.wait();
    };
    for (const auto& [job, packing, second_packing] : rounds) {
      const Arguments arguments(job, packing, rank, random);
      const DispatchOptions dispatch_options{job.align, random.next_int(4) == 0, nullptr,
                                             get_quantization(packing), job.expand};
      const auto weights =
          job.tokens[rank].weights.empty() ? std::nullopt : std::optional<View>(arguments.weights);
      const Batch batch =
          random.next_int(3) > 0
              ? exchange.dispatch(arguments.payload(), arguments.ids, weights, dispatch_options)
              : overwrite_and_wait(
                    exchange.dispatch_async(arguments.payload(), arguments.ids, weights, dispatch_options),
                    [&] { arguments.overwrite(); });
      const Array y = check_batch(batch, exchange.empty_like(batch), job, packing, rank,
                                  dispatch_options.static_shape, random);
      check_out(exchange.combine(y, batch, {.round_flags = static_cast<uint8_t>(1 << rank % 8)}), job, rank,
                options.invariant);
      EXPECT_EQ(exchange.get_round_flags(), (1 << std::min(job.ranks, 8)) - 1);

      if (packing == second_packing || packing == Packing::int8)
        check_backward(exchange, batch, y, job, rank, options.invariant, random);

      const Arguments other(negate_tokens(job), second_packing, rank, random);
      const RedispatchOptions redispatch_options{get_quantization(second_packing)};
      const Batch second =
          random.next_int(3) > 0
              ? exchange.redispatch(other.payload(), batch.route(), redispatch_options)
              : overwrite_and_wait(exchange.redispatch_async(other.payload(), batch, redispatch_options),
                                   [&] { other.overwrite(); });
      check_rows(second, negate_tokens(job), second_packing, rank, dispatch_options.static_shape);
      check_out(random.next_int(2) > 0
                    ? exchange.combine(y, second)
                    : overwrite_and_wait(exchange.combine_async(y, second),
                                         [&] { copy_to_device(y, Bytes(y.bytes(), 0x7e)); }),
                job, rank, options.invariant);
      for (const Tokens& tokens : job.tokens) {
        for (const int64_t id : tokens.ids) rows_per_expert[std::max<int64_t>(id, 0)] += id >= 0 ? 1 : 0;
      }
    }
    EXPECT_EQ(exchange.statistics().rows_per_expert, rows_per_expert);
  });
}

void check_in_lockstep(const std::vector<Round>& rounds, ExchangeOptions options, unsigned seed) {
  SCOPED_TRACE(testing::Message() << "seed " << seed << ", in lockstep");
  RandomGenerator random(seed);
  options.way = random.choose({Way::staged, Way::direct});
  Lockstep ranks(rounds[0].job.ranks, options);
  for (const auto& [job, packing, second_packing] : rounds) {
    std::vector<Arguments> live_arguments;
    std::vector<Payload> x, other;
    std::vector<View> ids, weights;
    for (int rank = 0; rank < job.ranks; ++rank) {
      other.push_back(
          live_arguments.emplace_back(negate_tokens(job), second_packing, rank, random).payload());
      const Arguments& arguments = live_arguments.emplace_back(job, packing, rank, random);
      x.push_back(arguments.payload());
      ids.push_back(arguments.ids);
      weights.push_back(arguments.weights);
    }
    const DispatchOptions dispatch_options{job.align, random.next_int(4) == 0, nullptr,
                                           get_quantization(packing), job.expand};
    const std::vector<Batch> batches = ranks.dispatch(x, ids, weights, dispatch_options);
    const std::vector<Batch> second_batches =
        ranks.redispatch(other, batches, {get_quantization(second_packing)});
    std::vector<Array> y;
    for (int rank = 0; rank < job.ranks; ++rank) {
      y.push_back(check_batch(batches[rank], ranks.empty_like(rank, batches[rank]), job, packing, rank,
                              dispatch_options.static_shape, random));
      check_rows(second_batches[rank], negate_tokens(job), second_packing, rank,
                 dispatch_options.static_shape);
    }
    const std::vector<Array> outputs = ranks.combine(std::vector<View>(y.begin(), y.end()), batches);
    for (int rank = 0; rank < job.ranks; ++rank) check_out(outputs[rank], job, rank, options.invariant);
  }
}

struct Sizes {
  int ranks, experts, hidden, topk, max_tokens;
};

// Runs several rounds on one exchange.
void check_job(const Sizes& sizes, unsigned seed, const std::string& simd = {}) {
  RandomGenerator random(seed);
  Job job{sizes.ranks,
          sizes.experts,
          sizes.hidden,
          sizes.topk,
          1,
          static_cast<Precision>(random.next_int(3)),
          make_default_owners(sizes.experts, sizes.ranks),
          {}};
  ExchangeOptions options = on_test_device(
      {sizes.experts, sizes.hidden, sizes.topk, sizes.max_tokens, static_cast<DType>(job.precision)});
  options.invariant = random.next_int(2) == 0;
  options.simd = simd;
  // A single Way::direct rank would create a pool on all ranks. With Way::automatic a GPU exchange has none.
  options.way = seed % 3 == 0 ? Way::automatic : Way::direct;
  if (!get_test_device().is_cuda() && seed % 5 < 2) options.allocator = std::make_shared<TestAllocator>();
  options.max_in_flight = random.choose({1, 4});
  if (random.next_int(3) == 0) {
    for (int64_t& owner : job.owners) owner = random.next_int(sizes.ranks);
    options.placement = job.owners;
  }
  const auto choose_packing = [&] { return static_cast<Packing>(random.choose({0, 0, 0, 1, 2, 3, 4})); };
  std::vector<Round> rounds;
  for (int round = 0; round < 3; ++round) {
    job.expand = random.next_int(4) > 0;
    job.align = job.expand ? random.choose({1, 1, 2, 5}) : 1;
    generate_tokens(job, sizes.max_tokens, random);
    rounds.push_back({job, choose_packing(), choose_packing()});
  }
  check_on_threads(rounds, options, seed);
  check_in_lockstep(rounds, options, seed);
}

class Conformance : public testing::TestWithParam<std::string> {};

TEST_P(Conformance, RandomJobsOnOneToEightRanks) {
  // Each other path runs its own range of seeds, a third as long.
  const unsigned seed_count =
      (get_test_device().is_cuda() ? 48 : 96) / (get_selected_path() == Path::mapped ? 1 : 3);
  const unsigned first_seed = static_cast<unsigned>(get_selected_path()) * seed_count;
  for (unsigned seed = first_seed; seed < first_seed + seed_count; ++seed) {
    RandomGenerator random(seed + 1000);
    check_job({1 + static_cast<int>(seed % 8), random.choose({1, 2, 7, 8, 30, 64}),
               random.choose({1, 7, 16, 33, 129, 264, 1032}), random.choose({1, 2, 3, 8, 10}),
               random.choose({1, 4, 19})},
              seed, GetParam());
  }
}

TEST_P(Conformance, RealHiddenSizes) {
  for (const int hidden : {2880, 6144, 7168}) check_job({2, 8, hidden, 4, 5}, hidden, GetParam());
}

INSTANTIATE_TEST_SUITE_P(Simd, Conformance,
                         testing::ValuesIn(get_test_device().is_cuda() || get_selected_path() != Path::mapped
                                               ? std::vector<std::string>(1)
                                               : simd_targets()),
                         [](const auto& target) { return target.param.empty() ? "best" : target.param; });

TEST(Shapes, AnyTopk) {
  for (const int topk : {14, 33, 40}) check_job({3, 40, 24, topk, 6}, topk);
}

TEST(Shapes, UnusualRankCounts) {
  // With more queued ranks in one process, their sockets would exceed the usual limit of 1,024 file
  // descriptors.
  const bool queued = get_selected_path() != Path::mapped;
  for (const int ranks : {queued ? 17 : 33, get_test_device().is_cuda() || queued ? 9 : 65})
    check_job({ranks, 70, 8, 3, 2}, ranks);
}

TEST(Shapes, LargeEnoughForSeveralWorkers) {
  // One such job already takes a simulated GPU 15 s.
  for (unsigned seed = 0; seed < (get_test_device().is_cuda() ? 1 : 3); ++seed)
    check_job({2, 6, 4, 4, 9000}, seed);
  for (unsigned seed = 3; seed < 5; ++seed) check_job({2, 6, 2050, 3, 160}, seed);
}

TEST(Shapes, LargeEnoughForBulkCopies) {
  for (unsigned seed = 0; seed < 6; ++seed) check_job({1 + static_cast<int>(seed % 3), 6, 2888, 3, 70}, seed);
  check_job({1, 40, 1024, 35, 80}, 6);
}

}  // namespace
}  // namespace tokenferry::test
