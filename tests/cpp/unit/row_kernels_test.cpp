// The row kernels of each instruction set, over special values, lengths and alignments.
#include "backend/cpu/row_kernels.hpp"

#include <cmath>
#include <numeric>
#include <random>

#include "support/ranks.hpp"
#include "support/reference.hpp"

namespace tokenferry::cpu {

// Used for test names.
inline std::ostream& operator<<(std::ostream& out, const RowKernels& kernels) { return out << kernels.name; }

}  // namespace tokenferry::cpu

namespace tokenferry::test {
namespace {

using Bytes = std::vector<uint8_t>;
constexpr uint8_t kGuard = 0xa5;
constexpr int kMarginBytes = 128;

std::byte* get_pointer(Bytes& bytes, int64_t offset) {
  return reinterpret_cast<std::byte*>(bytes.data()) + offset;
}

Bytes make_random_bytes(size_t count, std::mt19937& random) {
  Bytes bytes(count);
  for (uint8_t& byte : bytes) byte = random();
  return bytes;
}

Bytes add_guard_bytes(const Bytes& payload, int offset) {
  Bytes buffer(payload.size() + kMarginBytes, kGuard);
  std::ranges::copy(payload, buffer.begin() + offset);
  return buffer;
}

class RowKernels : public testing::TestWithParam<cpu::RowKernels> {
 protected:
  const cpu::RowKernels& kernels = GetParam();
  std::mt19937 random{7};
};

TEST_P(RowKernels, CopyStreamingIsExact) {
  for (const int bytes : {0, 2, 62, 64, 130, 1000}) {
    for (int offset = 0; offset < 64; offset += 2) {
      Bytes source = make_random_bytes(bytes + 1, random);
      Bytes destination(bytes + kMarginBytes, kGuard);
      kernels.copy_streaming(get_pointer(destination, offset), get_pointer(source, 1), bytes,
                             get_pointer(source, 0));
      kernels.finish_streaming();
      ASSERT_EQ(destination, add_guard_bytes({source.begin() + 1, source.end()}, offset));
    }
  }
}

// Random bits include NaNs, infinities and subnormals, and the weights cause overflow and underflow. Weights
// of 1 produce rounding ties and have a specialized loop.
TEST_P(RowKernels, SumIsBitExact) {
  for (int trial = 0; trial < 1500; ++trial) {
    const auto precision = static_cast<Precision>(trial % 3);
    const auto dtype = static_cast<DType>(precision);
    const int64_t hidden = 1 + static_cast<int64_t>(random() % (trial % 10 == 0 ? 3000 : 150));
    const RowFormat format{dtype, hidden, hidden * element_bytes(dtype)};

    std::vector<Bytes> rows(random() % 5);
    std::vector<Term> terms;
    Floats sums(hidden);
    for (Bytes& row : rows) {
      row = make_random_bytes(format.bytes, random);
      const float random_weight =
          std::ldexp(static_cast<float>(random() % 2001) - 1000, static_cast<int>(random() % 30) - 25);
      const float weight = trial % 4 == 0 ? 1 : random_weight;
      if (trial % 8 == 0) std::ranges::copy(encode_floats(precision, {-0.0F}), row.begin());
      terms.push_back({get_pointer(row, 0), weight});
      const Floats elements = decode_floats(precision, row.data(), hidden);
      for (int h = 0; h < hidden; ++h) sums[h] = std::fma(elements[h], weight, sums[h]);
    }
    for (float& sum : sums) sum = round_to_precision(precision, sum);

    const auto offset = static_cast<int>(random() % 16 * element_bytes(dtype));
    Bytes destination(format.bytes + kMarginBytes, kGuard);
    kernels.sum({format, get_pointer(destination, offset), terms, terms, random() % 2 == 0});
    kernels.finish_streaming();
    ASSERT_TRUE(destination == add_guard_bytes(encode_floats(precision, sums), offset)) << "trial " << trial;
  }
}

// Odd trials use random bits. Even trials use small integers, whose dot product is exact in any order.
TEST_P(RowKernels, ScaledCopyIsBitExactAndReturnsTheDotProduct) {
  for (int trial = 0; trial < 900; ++trial) {
    const auto precision = static_cast<Precision>(trial % 3);
    const auto dtype = static_cast<DType>(precision);
    const int64_t hidden = 1 + static_cast<int64_t>(random() % (trial % 10 == 0 ? 3000 : 150));
    const RowFormat format{dtype, hidden, hidden * element_bytes(dtype)};
    const bool with_product = trial % 2 == 0;
    const auto make_random_row = [&] {
      if (!with_product) return make_random_bytes(format.bytes, random);
      Floats integers(hidden);
      for (float& value : integers) value = static_cast<float>(random() % 33) - 16;
      return encode_floats(precision, integers);
    };
    Bytes row = make_random_row();
    Bytes dot_operand = make_random_row();
    const float weight =
        std::ldexp(static_cast<float>(random() % 2001) - 1000, static_cast<int>(random() % 30) - 25);
    Floats expected = decode_floats(precision, row.data(), hidden);
    const Floats others = decode_floats(precision, dot_operand.data(), hidden);
    const float expected_product = std::inner_product(expected.begin(), expected.end(), others.begin(), 0.0F);
    for (float& value : expected) value = round_to_precision(precision, std::fma(value, weight, 0.0F));

    const auto offset = static_cast<int>(random() % 16 * element_bytes(dtype));
    Bytes destination(format.bytes + kMarginBytes, kGuard);
    float product = 0.5F;
    kernels.scale_row(format, get_pointer(row, 0),
                      {get_pointer(destination, offset), weight,
                       with_product ? get_pointer(dot_operand, 0) : nullptr, &product},
                      get_pointer(row, 0), random() % 2 == 0);
    kernels.finish_streaming();
    ASSERT_TRUE(destination == add_guard_bytes(encode_floats(precision, expected), offset))
        << "trial " << trial;
    ASSERT_EQ(product, with_product ? expected_product : 0.5F) << "trial " << trial;
  }
}

TEST_P(RowKernels, DotProductIsIndependentOfAlignmentAndStoreType) {
  Floats values(1001);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  Bytes row = encode_floats(Precision::float32, values);
  std::ranges::shuffle(values, random);
  Bytes dot_operand = encode_floats(Precision::float32, values);
  Bytes destination(row.size() + kMarginBytes);
  const auto compute_product = [&](int offset, bool streaming) {
    float result = 0;
    kernels.scale_row({DType::float32, std::ssize(values), std::ssize(row)}, get_pointer(row, 0),
                      {get_pointer(destination, offset), 1, get_pointer(dot_operand, 0), &result},
                      get_pointer(row, 0), streaming);
    kernels.finish_streaming();
    return result;
  };
  for (int offset = 0; offset < 64; offset += 4)
    EXPECT_EQ(compute_product(offset, true), compute_product(0, false)) << offset;
}

// In half of the rows each block has a fixed maximum, so the other values cover every fp8 tie and subnormal.
TEST_P(RowKernels, QuantizeIsBitExact) {
  for (int trial = 0; trial < 1800; ++trial) {
    const auto precision = static_cast<Precision>(trial % 3);
    const auto packing = static_cast<Packing>(1 + trial / 3 % 3);
    const auto dtype = static_cast<DType>(precision);
    const int hidden = 1 + static_cast<int>(random() % (trial % 100 == 0 ? 20000 : 400));
    Floats values =
        decode_floats(precision, make_random_bytes(hidden * element_bytes(dtype), random).data(), hidden);
    const bool ties = trial / 9 % 2 == 0;
    for (int h = 0; h < hidden; ++h) {
      if (ties) {
        const float small =
            std::ldexp(static_cast<float>(random() % 255) - 127, -static_cast<int>(random() % 18));
        values[h] = h % 128 != 0 ? small : packing == Packing::int8 ? 127 : 448;
      } else if (trial % 7 != 0 && !std::isfinite(values[h])) {
        values[h] = 0;
      }
    }
    const PackedRows expected = pack_rows(packing, precision, values, hidden);
    Bytes row = encode_floats(precision, values);
    Bytes stored[] = {Bytes(hidden + kMarginBytes, kGuard), Bytes(hidden + kMarginBytes, kGuard)};
    const bool streaming = random() % 2 == 0;
    const auto get_offset = [&](int i) {
      return static_cast<int>(streaming ? -reinterpret_cast<uintptr_t>(stored[i].data()) % 64 : trial % 5);
    };
    const std::array destinations{get_pointer(stored[0], get_offset(0)),
                                  get_pointer(stored[1], get_offset(1))};
    Bytes scales(expected.scales.size() + kMarginBytes, kGuard);
    kernels.quantize({{dtype, hidden, std::ssize(row)},
                      static_cast<Quantization>(packing),
                      get_pointer(row, 0),
                      destinations,
                      streaming,
                      reinterpret_cast<float*>(get_pointer(scales, 4))});
    kernels.finish_streaming();
    ASSERT_TRUE(scales == add_guard_bytes(expected.scales, 4)) << "trial " << trial;
    for (int i = 0; i < 2; ++i)
      ASSERT_TRUE(stored[i] == add_guard_bytes(expected.payload, get_offset(i))) << "trial " << trial;
  }
}

TEST_P(RowKernels, DequantizeIsBitExact) {
  for (int trial = 0; trial < 600; ++trial) {
    const auto precision = static_cast<Precision>(trial % 3);
    const bool fp8 = trial % 2 == 0;
    const int hidden = 1 + static_cast<int>(random() % 600);
    const int block = random() % 2 == 0 ? hidden : 128;
    const Bytes stored = make_random_bytes(hidden, random);
    const Floats scales = decode_floats(Precision::float32, make_random_bytes(20, random).data(), 5);
    const float max_finite = precision == Precision::float16    ? 65504
                             : precision == Precision::bfloat16 ? 0x1.fep127F
                                                                : 0x1.fffffep127F;
    Floats expected(hidden);
    for (int h = 0; h < hidden; ++h) {
      const float value = fp8 ? decode_fp8(stored[h]) : static_cast<float>(static_cast<int8_t>(stored[h]));
      expected[h] =
          round_to_precision(precision, std::clamp(value * scales[h / block], -max_finite, max_finite));
    }
    const auto dtype = static_cast<DType>(precision);
    Bytes out(hidden * element_bytes(dtype) + kMarginBytes, kGuard);
    kernels.dequantize({stored.data(), fp8 ? DType::float8_e4m3fn : DType::int8, scales.data(), 1, hidden,
                        block, get_pointer(out, 4), dtype},
                       0);
    ASSERT_TRUE(out == add_guard_bytes(encode_floats(precision, expected), 4)) << "trial " << trial;
  }
}

INSTANTIATE_TEST_SUITE_P(Simd, RowKernels, testing::ValuesIn(cpu::get_supported_row_kernels()),
                         testing::PrintToStringParamName());

#ifdef __aarch64__
TEST(Simd, DefaultsToNeonOnArm) { EXPECT_EQ(cpu::get_row_kernels({}).name, "neon"); }
#endif

}  // namespace
}  // namespace tokenferry::test
