// Validates the payload of a dispatch, and derives its transfer format.
#include "exchange/payload_validation.hpp"

#include <array>
#include <format>

#include "base/limits.hpp"
#include "exchange/validation.hpp"

namespace tokenferry::internal {
namespace {

// Validates an array of any dtype that is sent as raw bytes, and returns its bytes per row.
int32_t validate_opaque_rows(std::string_view name, const View& array, int64_t token_count,
                             std::string_view expected_shape) {
  check_array(name, array, {array.dtype}, token_count, array.columns, expected_shape);
  check_range("the columns of a payload or its scales", array.columns, 0, 4 * kMaxHidden);
  return static_cast<int32_t>(array.columns * element_bytes(array.dtype));
}

}  // namespace

std::string_view name(Quantization quantization) {
  constexpr std::array kNames{"none", "int8", "fp8", "fp8_pow2"};
  return kNames.at(static_cast<size_t>(quantization));
}

moe::PayloadFormat validate_payload(const moe::ExchangeParams& params, Device device, const Payload& x,
                                    Quantization quantization, int64_t token_count,
                                    std::string_view expected_shape, Batch& batch) {
  const RowFormat& row = params.row;
  if (x.scales) {
    if (quantization != Quantization::none)
      throw std::invalid_argument(
          std::format("quantize is {}, but x has scales already", name(quantization)));
    const moe::PayloadFormat payload_format{
        quantization, validate_opaque_rows("the payload", x.rows, token_count, expected_shape),
        validate_opaque_rows("scales", *x.scales, token_count, expected_shape)};
    if (payload_format.staged_bytes() > params.get_recv_row_bytes()) {
      throw std::invalid_argument(
          std::format("a payload of {} bytes and its {} of scales take {} for each token, but the limit is "
                      "{}: make the exchange with a larger hidden size",
                      payload_format.payload_bytes, payload_format.scale_bytes, payload_format.staged_bytes(),
                      params.get_recv_row_bytes()));
    }
    batch.rows = Array(nullptr, device, x.rows.dtype, 0, x.rows.columns);
    batch.scales = Array(nullptr, device, x.scales->dtype, 0, x.scales->columns);
    return payload_format;
  }

  check_array("x", x.rows, {row.dtype}, token_count, row.hidden, expected_shape);
  check_range("quantize", static_cast<int64_t>(quantization), 0,
              static_cast<int64_t>(Quantization::fp8_pow2));
  if (quantization == Quantization::none) {
    batch.rows = Array(nullptr, device, row.dtype, 0, row.hidden);
    batch.scales.reset();
  } else if (quantization == Quantization::int8) {
    batch.rows = Array(nullptr, device, DType::int8, 0, row.hidden);
    batch.scales = Array(nullptr, device, DType::float32, 0);
  } else {
    batch.rows = Array(nullptr, device, DType::float8_e4m3fn, 0, row.hidden);
    batch.scales = Array(nullptr, device, DType::float32, 0, divide_up(row.hidden, kFp8Block));
  }
  return moe::PayloadFormat::from_row(row, quantization);
}

}  // namespace tokenferry::internal
