// SIMD versions of base/quantize.hpp for whole vectors. Each returns the number of values processed.
// row_kernels.cpp includes this file once per instruction set.

using ByteTag = hn::ScalableTag<uint8_t>;

// As many values as a vector has 16-bit lanes, in two vectors of floats.
template <class Element>
struct ValueGroup {
  static constexpr int64_t kValues = kVectorBytes / 2;
  static constexpr int64_t kBytes = kValues * sizeof(Element);
  static constexpr uint32_t kMagnitudes = sizeof(Element) == 2 ? 0x7fff7fff : kMagnitudeMask;

  // `mask` may clear the sign bits. The top bits of `signs` receive them, in value order.
  static HWY_INLINE void read(const std::byte* from, uint32_t mask, Floats* parts, Halves& signs) {
    const Words first = load(from);
    if constexpr (sizeof(Element) == 2) {
      for (int p = 0; p < 2; ++p)
        parts[p] = FloatConverter<Element>::widen_part(hn::And(first, splat_words(mask)), p);
      signs = as_halves(first);
    } else {
      const Words second = load(from + kVectorBytes);
      parts[0] = as_floats(hn::And(first, splat_words(mask)));
      parts[1] = as_floats(hn::And(second, splat_words(mask)));
      signs = hn::ConcatOdd(HalfTag(), as_halves(second), as_halves(first));
    }
  }

  // Packs the low 16 bits of the results for the two parts, in value order.
  static HWY_INLINE Halves join(Words first, Words second) {
    if constexpr (std::is_same_v<Element, BFloat16>) {
      return as_halves(hn::OrAnd(hn::ShiftLeft<16>(second), first, splat_words(0xffff)));
    } else {
      return hn::ConcatEven(HalfTag(), as_halves(second), as_halves(first));
    }
  }

  // `parts` must be in value order.
  static HWY_INLINE void write(Floats (&parts)[2], std::byte* to) {
    canonicalize_nans<Element>(parts);
    if constexpr (std::is_same_v<Element, BFloat16>) {
      const Halves first = as_halves(as_words(parts[0]));
      const Halves second = as_halves(as_words(parts[1]));
      store(FloatConverter<Element>::round(hn::ConcatOdd(HalfTag(), second, first),
                                           hn::ConcatEven(HalfTag(), second, first)),
            to);
    } else {
      for (int v = 0; v < kBytes / kVectorBytes; ++v)
        store(FloatConverter<Element>::pack(parts + v), to + v * kVectorBytes);
    }
  }
};

template <class Element>
HWY_INLINE int64_t find_max_magnitude(const std::byte* from, int64_t count, uint32_t& max_magnitude) {
  constexpr int64_t kStep = 2 * kVectorBytes / sizeof(Element);
  using Bits = std::conditional_t<sizeof(Element) == 2, uint16_t, uint32_t>;
  const hn::ScalableTag<Bits> tag;
  const auto magnitudes = [&](const std::byte* at) HWY_ATTR {
    return hn::BitCast(tag, hn::And(load(at), splat_words(ValueGroup<Element>::kMagnitudes)));
  };
  auto maximum = hn::Zero(tag);
  int64_t done = 0;
  for (; done + kStep <= count; done += kStep, from += 2 * kVectorBytes)
    maximum = hn::Max(maximum, hn::Max(magnitudes(from), magnitudes(from + kVectorBytes)));

  if constexpr (sizeof(Element) == 2)  // the upper half of each word gets the larger of the two
    maximum = hn::Max(maximum, as_halves(hn::ShiftLeft<16>(hn::BitCast(WordTag(), maximum))));
  const uint32_t word = hn::GetLane(hn::MaxOfLanes(WordTag(), hn::BitCast(WordTag(), maximum)));
  max_magnitude = get_magnitude_bits(
      static_cast<float>(bit_cast<Element>(static_cast<Bits>(word >> (32 - 8 * sizeof(Bits))))));
  return done;
}

// These two round with a floating-point addition, and leave the stored byte in the low bits of each word.
HWY_INLINE Words round_to_int8(Floats scaled) {
  return as_words(hn::Add(scaled, hn::Set(FloatTag(), 0x1.8p23F)));
}

// Added to 2^20 times its own power of two, a magnitude keeps four bits, which are the low bits of the sum.
// The sum's exponent supplies the rest. 152 corrects that exponent modulo 256; it is even, so ties still
// round to even.
HWY_INLINE Words round_to_fp8(Floats magnitude) {
  const Floats power = as_floats(
      hn::And(as_words(hn::Max(magnitude, hn::Set(FloatTag(), 0x1p-6F))), splat_words(kInfinityBits)));
  const Words sum = as_words(hn::MulAdd(power, hn::Set(FloatTag(), 0x1p20F + 152 * 0x1p-3F), magnitude));
  return hn::Add(sum, hn::ShiftRight<20>(sum));
}

// `factor` is the finite scale factor of the values' block. Each cache line is stored to all destinations at
// once, so that its stores overlap with the conversion of the next.
template <class Element>
HWY_INLINE int64_t quantize_vectors(const QuantizedRow& row, int64_t first, int64_t count, float factor) {
  using Values = ValueGroup<Element>;

  const Floats factors = hn::Set(FloatTag(), factor);
  const std::span<std::byte* const> destinations = row.destinations;
  const bool streaming = row.streaming;
  const auto convert_all = [&](auto convert) HWY_ATTR {
    int64_t at = first;
    for (; at + kCacheLineBytes <= first + count; at += kCacheLineBytes) {
      const std::byte* from = row.values + at * sizeof(Element);
      for (size_t i = 0; i < sizeof(Element); ++i)
        __builtin_prefetch(from + row.format.bytes + i * kCacheLineBytes, 0, 2);
      Words line[kLineVectors];
      for (int v = 0; v < kLineVectors; ++v, from += 2 * Values::kBytes) {
        line[v] = hn::BitCast(
            WordTag(), hn::ConcatEven(ByteTag(), hn::BitCast(ByteTag(), convert(from + Values::kBytes)),
                                      hn::BitCast(ByteTag(), convert(from))));
      }
      for (std::byte* destination : destinations) store(line, destination + at, streaming);
    }
    return at - first;
  };
  const auto to_int8 = [&](const std::byte* at) HWY_ATTR {
    Floats parts[2];
    Halves signs;
    Values::read(at, ~0U, parts, signs);
    return Values::join(round_to_int8(hn::Mul(parts[0], factors)), round_to_int8(hn::Mul(parts[1], factors)));
  };
  const auto to_fp8 = [&](const std::byte* at) HWY_ATTR {
    Floats parts[2];
    Halves signs;
    Values::read(at, Values::kMagnitudes, parts, signs);
    const Halves codes =
        Values::join(round_to_fp8(hn::Mul(parts[0], factors)), round_to_fp8(hn::Mul(parts[1], factors)));
    return hn::OrAnd(codes, hn::ShiftRight<8>(signs), splat_halves(0x80));
  };
  return row.quantization == Quantization::int8 ? convert_all(to_int8) : convert_all(to_fp8);
}

template <class Element>
HWY_INLINE int64_t dequantize_vectors(DType stored_dtype, const uint8_t* stored, int64_t count, float scale,
                                      std::byte* to) {
  using Values = ValueGroup<Element>;
  const Floats scales = hn::Set(FloatTag(), scale);
  const Floats max_magnitude = as_floats(splat_words(kMaxFiniteBits<Element>));
  const auto convert_all = [&](auto widen) HWY_ATTR {
    int64_t done = 0;
    for (; done + Values::kValues <= count; done += Values::kValues, to += Values::kBytes) {
      Floats parts[2];
      widen(stored + done, parts);
      for (Floats& part : parts) {
        part = hn::Mul(part, scales);
        part = hn::IfThenElse(hn::Gt(hn::Abs(part), max_magnitude), hn::CopySignToAbs(max_magnitude, part),
                              part);
      }
      Values::write(parts, to);
    }
    return done;
  };
  const auto from_int8 = [](const uint8_t* at, Floats* parts) HWY_ATTR {
    for (int p = 0; p < 2; ++p) {
      const auto bytes = hn::LoadU(hn::Rebind<int8_t, FloatTag>(),
                                   reinterpret_cast<const int8_t*>(at) + p * Values::kValues / 2);
      parts[p] = hn::ConvertTo(FloatTag(), hn::PromoteTo(hn::ScalableTag<int32_t>(), bytes));
    }
  };
  // Reinterpreted as float16, an fp8 value is 2^8 times smaller. That also holds for subnormals.
  const auto from_fp8 = [](const uint8_t* at, Floats* parts) HWY_ATTR {
    const Halves codes = hn::PromoteTo(HalfTag(), hn::LoadU(hn::Rebind<uint8_t, HalfTag>(), at));
    const Halves magnitudes = hn::And(codes, splat_halves(0x7f));
    const Halves numbers =
        hn::OrAnd(hn::ShiftLeft<7>(magnitudes), hn::ShiftLeft<8>(codes), splat_halves(0x8000));
    const Words packed = hn::BitCast(
        WordTag(), hn::IfThenElse(hn::Eq(magnitudes, splat_halves(0x7f)), splat_halves(0x7fff), numbers));
    for (int p = 0; p < 2; ++p)
      parts[p] = hn::Mul(FloatConverter<Float16>::widen_part(packed, p), hn::Set(FloatTag(), 0x1p8F));
  };
  return stored_dtype == DType::int8 ? convert_all(from_int8) : convert_all(from_fp8);
}
