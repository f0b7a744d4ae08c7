// The SIMD row kernels. Highway compiles this file once per target; only it and simd/ use Highway's macros.
#include "backend/cpu/row_kernels.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <format>
#include <limits>
#include <stdexcept>

// Only targets with a fused multiply-add give bit-identical results; other processors use the scalar loop.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | TOKENFERRY_NEON | HWY_EMU128 | HWY_SCALAR))
#define HWY_COMPILE_ALL_ATTAINABLE
#define HWY_IS_DEBUG_BUILD 0      // its assertions call into its library, which is not linked
#if __has_include(<hwy/timer.h>)  // later versions, which have it, give plain NEON another name
#define TOKENFERRY_NEON HWY_NEON_WITHOUT_AES
#else
#define TOKENFERRY_NEON HWY_NEON
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/row_kernels.cpp"
#include <hwy/foreach_target.h>  // before highway.h

#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace tokenferry::cpu::HWY_NAMESPACE {
namespace {

template <class Element>
void sum_scalars(const SummedRow& row) {
  for (int64_t h = 0; h < row.format.hidden; ++h) {
    float total = 0;
    for (const Term& term : row.terms) {
      total = std::fma(static_cast<float>(reinterpret_cast<const Element*>(term.row)[h]), term.weight, total);
    }
    reinterpret_cast<Element*>(row.destination)[h] = round_sum<Element>(total);
  }
}

#if HWY_TARGET == HWY_EMU128 || HWY_TARGET == HWY_SCALAR

void copy_streaming(std::byte* to, const std::byte* from, int64_t bytes, const std::byte*) {
  std::memcpy(to, from, bytes);
}

template <class Element>
void sum_row(const SummedRow& row) {
  sum_scalars<Element>(row);
}

// The SIMD versions of these process whole vectors, and return the number of values processed.
template <class Element>
int64_t find_max_magnitude(const std::byte*, int64_t, uint32_t&) {
  return 0;
}
template <class Element>
int64_t quantize_vectors(const QuantizedRow&, int64_t, int64_t, float) {
  return 0;
}
template <class Element>
int64_t dequantize_vectors(DType, const uint8_t*, int64_t, float, std::byte*) {
  return 0;
}

template <class Element>
int64_t scale_lines(const std::byte* row, const ScaledTarget& target, const std::byte*, int64_t bytes, bool,
                    float& product) {
  const auto value = [](const std::byte* at) {
    return static_cast<float>(*reinterpret_cast<const Element*>(at));
  };
  for (int64_t at = 0; at < bytes; at += sizeof(Element)) {
    if (target.dot_operand != nullptr) product += value(row + at) * value(target.dot_operand + at);
    *reinterpret_cast<Element*>(target.destination + at) =
        round_sum<Element>(std::fma(value(row + at), target.weight, 0.0F));
  }
  return bytes;
}

#else

#include "backend/cpu/simd/vectors.inc"
// These depend on vectors.inc.
#include "backend/cpu/simd/quantize.inc"
#include "backend/cpu/simd/sums.inc"

#endif

// The tail of a row after its whole vectors is zero-padded to this length.
constexpr int64_t kPaddedValues = 64;

template <class Element>
struct Padded {
  Padded(const std::byte* from, int64_t count_bytes) {
    std::memcpy(static_cast<void*>(values), from, count_bytes);
  }
  std::byte* bytes() { return reinterpret_cast<std::byte*>(values); }

  Element values[kPaddedValues]{};
};

template <class Element>
void quantize_padded(const QuantizedRow& row, int64_t first, int64_t count, float factor) {
  Padded<Element> padded(row.values + first * sizeof(Element), count * sizeof(Element));
  std::byte stored[kPaddedValues];
  std::byte* const destination = stored;
  const QuantizedRow chunk{row.format, row.quantization, padded.bytes(), {&destination, 1}, false, nullptr};
  for (int64_t h = std::isnan(factor) ? 0 : quantize_vectors<Element>(chunk, 0, kPaddedValues, factor);
       h < count; ++h)
    stored[h] = std::byte{quantize_value(row.quantization, static_cast<float>(padded.values[h]), factor)};
  for (std::byte* to : row.destinations) std::memcpy(to + first, stored, count);
}

// Blocks are processed in groups, so that a block's divisions do not wait for the previous block's
// conversion.
template <class Element>
void quantize_row(const QuantizedRow row) {
  const Quantization quantization = row.quantization;
  const int64_t hidden = row.format.hidden;
  float* scales = row.scales;
  constexpr int64_t kGroup = 64;
  const auto* values = reinterpret_cast<const Element*>(row.values);
  const int64_t block = get_scale_block_size(quantization, hidden);
  for (int64_t start = 0; start < hidden; start += kGroup * block, scales += kGroup) {
    const int64_t blocks = std::min(kGroup, divide_up(hidden - start, block));
    const auto for_each_block = [&](auto body) HWY_ATTR {
      for (int64_t i = 0, at = start; i < blocks; ++i, at += block) body(i, at, std::min(block, hidden - at));
    };
    float factors[kGroup];
    for_each_block([&](int64_t i, int64_t at, int64_t count) HWY_ATTR {
      uint32_t max_magnitude = 0;
      for (int64_t h = find_max_magnitude<Element>(row.values + at * sizeof(Element), count, max_magnitude);
           h < count; ++h)
        max_magnitude = std::max(max_magnitude, get_magnitude_bits(static_cast<float>(values[at + h])));
      const Scaling scaling = compute_scaling(quantization, max_magnitude);
      factors[i] = scaling.factor;
      scales[i] = scaling.scale;
    });
    for_each_block([&](int64_t i, int64_t at, int64_t count) HWY_ATTR {
      const int64_t done = std::isnan(factors[i]) ? 0 : quantize_vectors<Element>(row, at, count, factors[i]);
      for (int64_t h = at + done; h < at + count; h += kPaddedValues)
        quantize_padded<Element>(row, h, std::min(kPaddedValues, at + count - h), factors[i]);
    });
  }
}

template <class Element>
void dequantize_row(const Dequantization& job, int64_t row) {
  const uint8_t* stored = job.stored + row * job.hidden;
  const float* scale = job.scales + row * divide_up(job.hidden, job.block);
  Element* out = reinterpret_cast<Element*>(job.out) + row * job.hidden;
  for (int64_t at = 0; at < job.hidden; at += job.block, ++scale) {
    const int64_t count = std::min(job.block, job.hidden - at);
    int64_t h = dequantize_vectors<Element>(job.stored_dtype, stored + at, count, *scale,
                                            reinterpret_cast<std::byte*>(out + at));
    for (; h < count; ++h) out[at + h] = dequantize_value<Element>(job.stored_dtype, stored[at + h], *scale);
  }
}

void sum(const SummedRow& row) {
  visit_element_type(row.format.dtype, [&]<class Element>(Element) { sum_row<Element>(row); });
}

void scale_row(const RowFormat& format, const std::byte* row, const ScaledTarget& target,
               const std::byte* next, bool streaming) {
  visit_element_type(format.dtype, [&]<class Element>(Element) {
    float product = 0;
    // Lines are counted from the row's start, so that the summation order is independent of the address.
    const int64_t at =
        scale_lines<Element>(row, target, next, format.bytes,
                             streaming && get_bytes_to_cache_line(target.destination) == 0, product);
    if (const int64_t tail_bytes = format.bytes - at; tail_bytes > 0) {
      Padded<Element> row_tail(row + at, tail_bytes);
      Padded<Element> dot_operand((target.dot_operand != nullptr ? target.dot_operand : row) + at,
                                  tail_bytes);
      scale_lines<Element>(row_tail.bytes(), {row_tail.bytes(), target.weight, dot_operand.bytes(), nullptr},
                           row_tail.bytes(), kCacheLineBytes, false, product);
      std::memcpy(target.destination + at, row_tail.bytes(), tail_bytes);
    }
    if (target.dot_operand != nullptr) *target.dot_product = product;
  });
}

void quantize(const QuantizedRow& row) {
  visit_element_type(row.format.dtype, [&]<class Element>(Element) { quantize_row<Element>(row); });
}

void dequantize(const Dequantization& job, int64_t row) {
  visit_element_type(job.dtype, [&]<class Element>(Element) { dequantize_row<Element>(job, row); });
}

void finish_streaming() { hwy::FlushStream(); }

RowKernels make_kernels(std::string_view name) {
  return {name,           HWY_MAX_BYTES >= kCacheLineBytes,
          copy_streaming, sum,
          scale_row,      quantize,
          dequantize,     finish_streaming};
}

}  // namespace
}  // namespace tokenferry::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tokenferry::cpu {

const std::vector<RowKernels>& get_supported_row_kernels() {
  static const std::vector<RowKernels> supported = [] {
    std::vector<RowKernels> found;
#if HWY_ARCH_X86_64
    // These builtins also check that the OS saves the wide registers. Every processor with these features has
    // the others that Highway's targets need, such as F16C.
    __builtin_cpu_init();
    const bool avx2 =
        __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512bw");
    if (avx512) found.push_back(N_AVX3::make_kernels("avx512"));
    if (avx2) found.push_back(N_AVX2::make_kernels("avx2"));
#endif
    // The baseline target of the architecture.
    found.push_back(HWY_NAMESPACE::make_kernels(HWY_TARGET == TOKENFERRY_NEON ? "neon" : "scalar"));
    return found;
  }();
  return supported;
}

const RowKernels& get_row_kernels(std::string_view name) {
  std::string names;
  for (const RowKernels& kernels : get_supported_row_kernels()) {
    if (name.empty() || name == kernels.name) return kernels;
    names.append(names.empty() ? "" : ", ").append(kernels.name);
  }
  throw std::invalid_argument(std::format("simd is \"{}\", but this processor has {}", name, names));
}

}  // namespace tokenferry::cpu
#endif
