// Streaming copies and weighted sums.
// row_kernels.cpp includes this file once per instruction set.

constexpr int kStepVectors = std::min(4, 2 * kLineVectors);  // so that the accumulators fit in registers
constexpr int64_t kBytesInFlight = 12 << 10;                 // prefetch distance, over all terms of a sum

// Only whole cache lines are streamed, since a partial line forces a read from memory. The partial lines at
// the row's ends are prefetched here, and written last with cached stores. Returns the bytes before the first
// whole line.
HWY_INLINE int64_t prefetch_ends(std::byte* to, int64_t bytes) {
  const int64_t head = std::min(bytes, get_bytes_to_cache_line(to));
  if (head != 0) __builtin_prefetch(to, 1);
  if (get_bytes_to_cache_line(to + bytes) != 0) __builtin_prefetch(to + bytes - 1, 1);
  return head;
}

void copy_streaming(std::byte* to, const std::byte* from, int64_t bytes, const std::byte* next) {
  const int64_t head = prefetch_ends(to, bytes);
  int64_t at = head;
  for (; at + kCacheLineBytes <= bytes; at += kCacheLineBytes) {
    __builtin_prefetch(next + at, 0, 2);
    Words line[kLineVectors];
    for (int v = 0; v < kLineVectors; ++v) line[v] = load(from + at + v * kVectorBytes);
    store(line, to + at, true);
  }
  std::memcpy(to, from, head);
  std::memcpy(to + at, from + at, bytes - at);
}

// Sums the terms' vectors at offset `at`. If Terms is a small std::array, the terms stay in registers.
template <class Element, class Terms>
struct WeightedSum {
  Terms terms;

  template <size_t kVectors>
  HWY_INLINE void operator()(int64_t at, Words (&sums)[kVectors]) const {
    constexpr int kParts = FloatConverter<Element>::kParts;
    Floats totals[kVectors * kParts];
    for (Floats& total : totals) total = hn::Zero(FloatTag());
    for (const Term& term : terms) {
      const Floats weight = hn::Set(FloatTag(), term.weight);
      for (size_t v = 0; v < kVectors; ++v) {
        const Words packed = load(term.row + at + v * kVectorBytes);
        for (int p = 0; p < kParts; ++p)
          totals[v * kParts + p] =
              hn::MulAdd(FloatConverter<Element>::widen_part(packed, p), weight, totals[v * kParts + p]);
      }
    }
    pack<Element>(totals, sums);
  }
};

// The same for one term with a weight of 1, which only canonicalises NaN and negative zero.
template <class Element>
struct SingleTermSum {
  const std::byte* row;

  template <size_t kVectors>
  HWY_INLINE void operator()(int64_t at, Words (&sums)[kVectors]) const {
    using Bits = std::conditional_t<sizeof(Element) == 2, int16_t, int32_t>;
    const hn::ScalableTag<Bits> tag;
    const auto nan = hn::Set(tag, std::numeric_limits<Bits>::max());
    const auto infinity = hn::Set(tag, bit_cast<Bits>(Element(INFINITY)));
    for (size_t v = 0; v < kVectors; ++v) {
      const auto bits = hn::BitCast(tag, load(row + at + v * kVectorBytes));
      const auto magnitudes = hn::And(bits, nan);
      const auto numbers = hn::IfThenZeroElse(hn::Eq(magnitudes, hn::Zero(tag)), bits);
      sums[v] = hn::BitCast(WordTag(), hn::IfThenElse(hn::Gt(magnitudes, infinity), nan, numbers));
    }
  }
};

// The row must be at least one cache line long.
template <class Sum>
HWY_INLINE void store_sums(const SummedRow& row, const Sum sum) {
  constexpr int64_t kStepBytes = kStepVectors * kVectorBytes;
  std::byte* const to = row.destination;
  const int64_t bytes = row.format.bytes;
  const bool streaming = row.streaming;
  const int64_t head = streaming ? prefetch_ends(to, bytes) : 0;
  const int64_t distance =
      std::min(std::clamp<int64_t>(kBytesInFlight / (std::ssize(row.terms) + 1), 1024, 4096), bytes);
  int64_t at = head;
  for (; at + kStepBytes <= bytes; at += kStepBytes) {
    const int64_t ahead = at - head + distance;
    const bool wraps = ahead >= bytes;
    for (const Term& term : wraps ? row.next : row.terms) {
      for (int64_t i = 0; i < kStepBytes; i += kCacheLineBytes)
        __builtin_prefetch(term.row + ahead - (wraps ? bytes : 0) + i);
    }
    Words sums[kStepVectors];
    sum(at, sums);
    store(sums, to + at, streaming);
  }

  // The tail is summed line by line. A line that would cross the row's end is shifted back into the row.
  const auto finish = [&](int64_t first, int64_t count) HWY_ATTR {
    const int64_t start = std::min(first, bytes - kCacheLineBytes);
    Words line[kLineVectors];
    sum(start, line);
    if (count == kCacheLineBytes || !streaming) return store(line, to + start, streaming);
    std::memcpy(to + first, reinterpret_cast<const std::byte*>(line) + (first - start), count);
  };
  for (; at < bytes; at += kCacheLineBytes) finish(at, std::min(kCacheLineBytes, bytes - at));
  if (head != 0) finish(0, head);
}

template <class Element>
void sum_row(const SummedRow& row) {
  const std::span<const Term> terms = row.terms;
  if (row.format.bytes < kCacheLineBytes) return sum_scalars<Element>(row);
  if (terms.size() == 1 && terms[0].weight == 1) return store_sums(row, SingleTermSum<Element>{terms[0].row});
  if (terms.size() == 1) return store_sums(row, WeightedSum<Element, std::array<Term, 1>>{{terms[0]}});
  if (terms.size() == 2)
    return store_sums(row, WeightedSum<Element, std::array<Term, 2>>{{terms[0], terms[1]}});
  store_sums(row, WeightedSum<Element, std::span<const Term>>{terms});
}

// Processes whole cache lines, and returns the number of bytes processed.
template <class Element>
int64_t scale_lines(const std::byte* row, const ScaledTarget& target, const std::byte* next, int64_t bytes,
                    bool streaming, float& product) {
  constexpr int kParts = FloatConverter<Element>::kParts;
  const Floats weight = hn::Set(FloatTag(), target.weight);
  std::byte* const destination = target.destination;
  const std::byte* const dot_operand = target.dot_operand != nullptr ? target.dot_operand : row;
  if (streaming) prefetch_ends(destination, bytes);
  Floats products[kLineVectors * kParts];
  for (Floats& sum : products) sum = hn::Zero(FloatTag());
  int64_t at = 0;
  for (; at + kCacheLineBytes <= bytes; at += kCacheLineBytes) {
    __builtin_prefetch(next + at, 0, 2);
    __builtin_prefetch(row + bytes + at, 0, 2);
    Floats parts[kLineVectors * kParts];
    for (int i = 0; i < kLineVectors * kParts; ++i) {
      const int64_t offset = at + i / kParts * kVectorBytes;
      const Floats values = FloatConverter<Element>::widen_part(load(row + offset), i % kParts);
      products[i] = hn::MulAdd(
          values, FloatConverter<Element>::widen_part(load(dot_operand + offset), i % kParts), products[i]);
      parts[i] = hn::MulAdd(values, weight, hn::Zero(FloatTag()));
    }
    Words line[kLineVectors];
    pack<Element>(parts, line);
    store(line, destination + at, streaming);
  }
  for (int i = 1; i < kLineVectors * kParts; ++i) products[0] = hn::Add(products[0], products[i]);
  product += hn::GetLane(hn::SumOfLanes(FloatTag(), products[0]));
  return at;
}
