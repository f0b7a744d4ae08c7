// Validation of the rows and scales that a dispatch sends.
#pragma once

#include "moe/context.hpp"
#include "tokenferry/exchange.hpp"

namespace tokenferry::internal {

std::string_view name(Quantization quantization);

// Also sets `batch.rows` and `batch.scales` to empty arrays with the dtypes and widths that will be received.
// `expected_shape` describes the shape of `x` in error messages.
moe::PayloadFormat validate_payload(const moe::ExchangeParams& params, Device device, const Payload& x,
                                    Quantization quantization, int64_t token_count,
                                    std::string_view expected_shape, Batch& batch);

}  // namespace tokenferry::internal
