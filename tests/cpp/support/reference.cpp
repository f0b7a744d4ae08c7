// The reference implementation of dispatch, combine, their gradients and quantization.
#include "reference.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace tokenferry::test {
namespace {

struct FloatFormat {
  int fraction_bits, bias;
};

FloatFormat get_float_format(Precision precision) {
  if (precision == Precision::bfloat16) return {7, 127};
  return precision == Precision::float16 ? FloatFormat{10, 15} : FloatFormat{23, 127};
}

// std::ldexp(1.0, exponent) and std::ilogb(value) for the range of float. libm's would take most of the
// suite's time.
double get_power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}
int get_exponent(double value) {
  return static_cast<int>(std::bit_cast<uint64_t>(value) >> 52 & 0x7ff) - 1023;
}

// Each expert applies a different function, so a misrouted row changes the result.
float apply_expert(const Job& job, int64_t id, float value) {
  return round_to_precision(job.precision,
                            value * (1 + static_cast<float>(id % 61) / 16) - static_cast<float>(id % 3));
}

uint16_t encode_16_bits(FloatFormat format, float value) {
  if (std::isnan(value)) return 0x7fff;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isinf(value)) return sign | (2 * format.bias + 1) << format.fraction_bits;
  const int exponent = std::max(get_exponent(value), 1 - format.bias);
  const auto significand =
      static_cast<int>(std::fabs(double{value}) * get_power_of_two(format.fraction_bits - exponent));
  return sign | (((exponent + format.bias - 1) << format.fraction_bits) + significand);
}

float decode_16_bits(FloatFormat format, uint16_t bits) {
  const int exponent = (bits & 0x7fff) >> format.fraction_bits;
  const int fraction = bits & ((1 << format.fraction_bits) - 1);
  const int significand = fraction + (exponent > 0 ? 1 << format.fraction_bits : 0);
  double magnitude =
      significand * get_power_of_two(std::max(exponent, 1) - format.bias - format.fraction_bits);
  if (exponent == 2 * format.bias + 1) magnitude = fraction == 0 ? INFINITY : NAN;
  return static_cast<float>(bits >= 0x8000 ? -magnitude : magnitude);
}

float get_weight(const Tokens& tokens, int pair) { return tokens.weights.empty() ? 1 : tokens.weights[pair]; }

// Element `i` of the weighted sum over the experts of `rank`, as a kernel computes it with expand=false.
float compute_rank_sum(const Job& job, const Tokens& tokens, int i, int64_t rank) {
  float sum = 0;
  for (int pair = i / job.hidden * job.topk, end = pair + job.topk; pair < end; ++pair) {
    const int64_t id = tokens.ids[pair];
    if (id >= 0 && job.owners[id] == rank)
      sum = std::fma(get_weight(tokens, pair), apply_expert(job, id, tokens.x[i]), sum);
  }
  return round_to_precision(job.precision, sum);
}

ExpectedDispatch compute_unexpanded_dispatch(const Job& job, int rank,
                                             const std::vector<int32_t>& tokens_per_expert) {
  ExpectedDispatch result;
  result.tokens_per_expert = tokens_per_expert;
  const auto is_local = [&](int64_t id) { return id >= 0 && job.owners[id] == rank; };
  for (int source = 0; source < job.ranks; ++source) {
    const Tokens& tokens = job.tokens[source];
    for (int token = 0, first = 0; token < tokens.count; ++token, first += job.topk) {
      if (std::none_of(tokens.ids.begin() + first, tokens.ids.begin() + first + job.topk, is_local)) continue;
      result.sources.insert(result.sources.end(), {source, token, -1});
      for (int pair = first; pair < first + job.topk; ++pair) {
        const int64_t id = tokens.ids[pair];
        result.weights.push_back(is_local(id) ? get_weight(tokens, pair) : 0);
        result.expert_ids.push_back(
            is_local(id) ? static_cast<int32_t>(std::count(job.owners.begin(), job.owners.begin() + id, rank))
                         : -1);
      }
      for (int h = 0; h < job.hidden; ++h)
        result.expert_output.push_back(compute_rank_sum(job, tokens, token * job.hidden + h, rank));
    }
  }
  return result;
}

uint8_t encode_fp8(float value) {
  const int exponent = std::max(get_exponent(value), -6);
  const auto significand =
      static_cast<int>(std::rint(std::fabs(double{value}) * get_power_of_two(3 - exponent)));
  return (std::signbit(value) ? 0x80 : 0) | std::min((exponent + 6) * 8 + significand, 0x7e);
}

void quantize_block(Packing packing, const std::vector<float>& values, PackedRows& packed) {
  const bool finite = std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
  float max_magnitude = 0;
  for (const float value : values) max_magnitude = std::max(max_magnitude, std::fabs(value));
  float factor = 127 / (max_magnitude + 1e-12F);
  float scale = 1 / factor;
  if (packing != Packing::int8) {
    factor = 448 / std::max(max_magnitude, 1e-4F);
    scale = std::max(max_magnitude, 1e-4F) / 448;
  }
  if (packing == Packing::fp8_pow2) {
    scale = static_cast<float>(std::exp2(std::ceil(std::log2(double{scale}))));
    factor = 1 / scale;
  }
  for (const float value : values) {
    if (packing == Packing::int8) {
      packed.payload.push_back(finite ? static_cast<int>(std::nearbyint(value * factor)) : 0);
    } else {
      packed.payload.push_back(finite ? encode_fp8(value * factor) : 0x7f);
    }
  }
  const std::vector<uint8_t> bytes = encode_floats(Precision::float32, {finite ? scale : NAN});
  packed.scales.insert(packed.scales.end(), bytes.begin(), bytes.end());
}

}  // namespace

float round_to_precision(Precision precision, float value) {
  if (!std::isfinite(value) || value == 0) return value;
  const FloatFormat format = get_float_format(precision);
  const int ulp_exponent = std::max(get_exponent(value), 1 - format.bias) - format.fraction_bits;
  const double rounded = std::rint(value * get_power_of_two(-ulp_exponent)) * get_power_of_two(ulp_exponent);
  return std::fabs(rounded) >= get_power_of_two(format.bias + 1) ? value * INFINITY
                                                                 : static_cast<float>(rounded);
}

std::vector<uint8_t> encode_floats(Precision precision, const std::vector<float>& values) {
  const size_t width = precision == Precision::float32 ? 4 : 2;
  std::vector<uint8_t> bytes(values.size() * width);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t wide = std::isnan(values[i]) ? 0x7fffffff : std::bit_cast<uint32_t>(values[i]);
    const uint32_t bits = width == 4 ? wide : encode_16_bits(get_float_format(precision), values[i]);
    std::memcpy(&bytes[i * width], &bits, width);
  }
  return bytes;
}

std::vector<float> decode_floats(Precision precision, const void* data, size_t count) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) {
    values[i] = precision == Precision::float32
                    ? static_cast<const float*>(data)[i]
                    : decode_16_bits(get_float_format(precision), static_cast<const uint16_t*>(data)[i]);
  }
  return values;
}

std::vector<int64_t> make_default_owners(int experts, int ranks) {
  std::vector<int64_t> owners;
  for (int rank = 0; rank < ranks; ++rank) {
    owners.insert(owners.end(), experts / ranks + (rank < experts % ranks ? 1 : 0), rank);
  }
  return owners;
}

float decode_fp8(uint8_t code) {
  const int exponent = (code & 0x7f) >> 3;
  const float magnitude =
      (code & 0x7f) == 0x7f
          ? NAN
          : std::ldexp(static_cast<float>(code % 8 + (exponent > 0 ? 8 : 0)), std::max(exponent, 1) - 10);
  return code >= 0x80 ? -magnitude : magnitude;
}

PackedRows pack_rows(Packing packing, Precision precision, const std::vector<float>& rows, int hidden) {
  PackedRows packed;
  for (auto first = rows.begin(); first != rows.end(); first += hidden) {
    if (packing == Packing::none || packing == Packing::opaque) {
      const std::vector<uint8_t> bytes = encode_floats(precision, {first, first + hidden});
      const bool opaque = packing == Packing::opaque;
      packed.payload.insert(packed.payload.end(), bytes.begin(),
                            opaque ? bytes.begin() + (hidden + 1) / 2 : bytes.end());
      if (opaque)
        packed.scales.insert(packed.scales.end(), bytes.end() - 1 - (hidden > 1 ? hidden % 3 : 0),
                             bytes.end());
      continue;
    }
    const int block = packing == Packing::int8 ? hidden : 128;
    for (int start = 0; start < hidden; start += block)
      quantize_block(packing, {first + start, first + std::min(start + block, hidden)}, packed);
  }
  return packed;
}

ExpectedDispatch compute_expected_dispatch(const Job& job, int rank) {
  ExpectedDispatch result;
  for (int id = 0; id < job.experts; ++id) {
    if (job.owners[id] != rank) continue;
    int count = 0;
    for (int source = 0; source < job.ranks; ++source) {
      const Tokens& tokens = job.tokens[source];
      for (int pair = 0; pair < tokens.count * job.topk; ++pair) {
        if (tokens.ids[pair] != id) continue;
        ++count;
        result.sources.insert(result.sources.end(), {source, pair / job.topk, pair % job.topk});
        result.weights.push_back(get_weight(tokens, pair));
        for (int h = 0; h < job.hidden; ++h)
          result.expert_output.push_back(apply_expert(job, id, tokens.x[pair / job.topk * job.hidden + h]));
      }
      result.ends.push_back(static_cast<int32_t>(result.weights.size()));
    }
    result.tokens_per_expert.push_back(count);
    for (; count % job.align != 0; ++count) {
      result.sources.insert(result.sources.end(), 3, -1);
      result.weights.push_back(0);
      result.expert_output.insert(result.expert_output.end(), job.hidden, NAN);
    }
  }
  return job.expand ? result : compute_unexpanded_dispatch(job, rank, result.tokens_per_expert);
}

PackedRows compute_expected_rows(const Job& job, const ExpectedDispatch& received, Packing packing) {
  PackedRows rows;
  for (size_t i = 0; i < received.sources.size(); i += 3) {
    const bool padding = received.sources[i] < 0;
    std::vector<float> row(job.hidden);
    if (!padding)
      std::copy_n(job.tokens[received.sources[i]].x.begin() + int64_t{received.sources[i + 1]} * job.hidden,
                  job.hidden, row.begin());
    PackedRows packed_row = pack_rows(packing, job.precision, row, job.hidden);
    if (padding) std::ranges::fill(packed_row.scales, 0);
    rows.payload.insert(rows.payload.end(), packed_row.payload.begin(), packed_row.payload.end());
    rows.scales.insert(rows.scales.end(), packed_row.scales.begin(), packed_row.scales.end());
  }
  return rows;
}

ExpectedCombine compute_expected_combine(const Job& job, int rank) {
  const Tokens& tokens = job.tokens[rank];
  const float relative_error =
      std::ldexp(2.0F, -get_float_format(job.precision).fraction_bits) + static_cast<float>(job.topk) * 2e-7F;
  ExpectedCombine out;
  for (int i = 0; i < tokens.count * job.hidden; ++i) {
    float sum = 0;
    float magnitude = 0;
    for (int pair = i / job.hidden * job.topk, end = pair + job.topk; pair < end; ++pair) {
      if (tokens.ids[pair] < 0) continue;
      const int64_t owner = job.owners[tokens.ids[pair]];
      if (!job.expand && std::any_of(tokens.ids.begin() + pair + 1, tokens.ids.begin() + end,
                                     [&](int64_t id) { return id >= 0 && job.owners[id] == owner; }))
        continue;
      const float weight = job.expand ? get_weight(tokens, pair) : 1;
      const float term = job.expand ? apply_expert(job, tokens.ids[pair], tokens.x[i])
                                    : compute_rank_sum(job, tokens, i, owner);
      sum = std::fma(term, weight, sum);
      magnitude += std::fabs(term * weight) + 1e-3F;
    }
    out.invariant.push_back(round_to_precision(job.precision, sum));
    out.tolerance.push_back(magnitude * relative_error);
  }
  return out;
}

ExpectedBackward compute_expected_backward(const Job& job, int rank) {
  const ExpectedDispatch received = compute_expected_dispatch(job, rank);
  ExpectedBackward backward;
  for (size_t row = 0; 3 * row < received.sources.size(); ++row) {
    const int source = received.sources[3 * row];
    double& product = backward.products.emplace_back();
    for (int h = 0; h < job.hidden; ++h) {
      const float gradient =
          source < 0 ? 0 : job.tokens[source].x[received.sources[3 * row + 1] * job.hidden + h];
      backward.y_gradient.push_back(round_to_precision(
          job.precision, std::fma(gradient, job.expand ? received.weights[row] : 1, 0.0F)));
      if (source >= 0) product += double{gradient} * received.expert_output[row * job.hidden + h];
    }
  }
  const Tokens& tokens = job.tokens[rank];
  for (int pair = 0; pair < tokens.count * job.topk; ++pair)
    backward.routed_weights.push_back(tokens.ids[pair] < 0 ? 0 : get_weight(tokens, pair));
  return backward;
}

}  // namespace tokenferry::test
