// One dispatch and combine from C++. Expert e multiplies its rows by e.
//
//   tokenferry run -n 2 ./round_trip
#include <iostream>
#include <print>
#include <tokenferry/tokenferry.hpp>
#include <vector>

int main() try {
  using namespace tokenferry;
  constexpr int64_t kHidden = 4;
  const Group group = Group::from_env();
  Exchange exchange(
      group, {.num_experts = 4, .hidden = kHidden, .topk = 2, .max_tokens = 8, .dtype = DType::float32});

  const std::vector<float> x(kHidden, 1.0F + static_cast<float>(group.rank()));
  const std::vector<int32_t> ids{1, 3};
  const std::vector<float> weights{0.5F, 0.5F};
  const Batch batch = exchange.dispatch(view(x, kHidden), view(ids, 2), view(weights, 2));

  auto value = batch.rows.values<float>().begin();
  auto count = batch.tokens_per_expert.values<int32_t>().begin();
  for (const int32_t expert : exchange.local_experts()) {
    for (const auto end = value + *count++ * kHidden; value != end; ++value)
      *value *= static_cast<float>(expert);
  }

  const Array out = exchange.combine(batch.rows, batch);
  std::println("rank {} of {}: {}", group.rank(), group.size(), out.values<float>()[0]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
