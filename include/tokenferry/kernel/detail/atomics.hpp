// Remote atomics. Each one is expressed as a masked fetch-add or a masked compare-and-swap.
#pragma once

#include <cstdint>
#include <type_traits>

#include "tokenferry/kernel/detail/symmetric.hpp"

namespace tokenferry {

struct Atomic {
  enum class Kind : uint32_t { fetch_add, compare_swap };

  Kind kind;
  uint32_t bytes;    // 4 or 8; the operands are zero-extended
  uint64_t operand;  // the addend, or the value to swap in
  uint64_t mask;     // fetch_add: bits whose carry-out is dropped; compare_swap: bits to replace
  uint64_t compare;  // compare_swap only, as is compare_mask
  uint64_t compare_mask;

  TOKENFERRY_HD uint64_t get_full_mask() const { return bytes == 8 ? UINT64_MAX : UINT32_MAX; }
  TOKENFERRY_HD bool is_unmasked() const {
    return kind == Kind::fetch_add ? mask == 0 : mask == get_full_mask() && compare_mask == get_full_mask();
  }

  TOKENFERRY_HD uint64_t compute_new_value(uint64_t old) const {
    if (kind == Kind::fetch_add) return ((old & ~mask) + (operand & ~mask)) ^ ((old ^ operand) & mask);
    return ((old ^ compare) & compare_mask) == 0 ? (old & ~mask) | (operand & mask) : old;
  }

  // Applies the operation to `word` and returns the previous value. Mapped callers and the target's proxy
  // both use this function, so their operations are mutually atomic. It is acq_rel so that it can implement
  // locks.
  TOKENFERRY_HD uint64_t apply(void* word) const {
    return bytes == 8 ? apply_to_word(*static_cast<uint64_t*>(word))
                      : apply_to_word(*static_cast<uint32_t*>(word));
  }

 private:
  template <class Word>
  TOKENFERRY_HD Word apply_to_word(Word& word) const {
    constexpr auto kOrder = memory::memory_order_acq_rel;
    const AtomicRef<Word> atomic_word(word);
    if (kind == Kind::fetch_add && mask == 0)
      return atomic_word.fetch_add(static_cast<Word>(operand), kOrder);
    Word old = atomic_word.load(memory::memory_order_relaxed);
    while (!atomic_word.compare_exchange_weak(old, static_cast<Word>(compute_new_value(old)), kOrder)) {
    }
    return old;
  }
};

template <class T>
concept AtomicWord = std::is_integral_v<T> && (sizeof(T) == 4 || sizeof(T) == 8);

// The OpenSHMEM-style atomics, as a CRTP base. Self provides
//   uint64_t atomic(Symmetric<T> word, Atomic, int32_t peer, bool fetching)
// Each operates on `peer`'s copy of `word`. Those that return the previous value block; set() and add() are
// complete after the next quiet().
template <class Self>
class Atomics {
  template <class T>
  using Value = std::type_identity_t<T>;

 public:
  // A set bit of `boundaries` drops the carry out of that bit, so one word can hold several counters.
  template <AtomicWord T>
  TOKENFERRY_HD T masked_fetch_add(Symmetric<T> word, Value<T> value, Value<T> boundaries,
                                   int32_t peer) const {
    return execute_atomic(word, make_fetch_add(value, boundaries), peer);
  }
  // If `word` equals `expected` in the bits of `compare_mask`, replaces its bits in `swap_mask` with those of
  // `value`.
  template <AtomicWord T>
  TOKENFERRY_HD T masked_compare_swap(Symmetric<T> word, Value<T> expected, Value<T> value,
                                      Value<T> compare_mask, Value<T> swap_mask, int32_t peer) const {
    return execute_atomic(word, make_compare_swap(value, swap_mask, expected, compare_mask), peer);
  }

  template <AtomicWord T>
  TOKENFERRY_HD T fetch(Symmetric<T> word, int32_t peer) const {
    return execute_atomic(word, make_fetch_add(T{0}), peer);
  }
  template <AtomicWord T>
  TOKENFERRY_HD void set(Symmetric<T> word, Value<T> value, int32_t peer) const {
    execute_atomic(word, make_compare_swap<T>(value, ~T{0}), peer, false);
  }
  template <AtomicWord T>
  TOKENFERRY_HD T swap(Symmetric<T> word, Value<T> value, int32_t peer) const {
    return execute_atomic(word, make_compare_swap<T>(value, ~T{0}), peer);
  }
  template <AtomicWord T>
  TOKENFERRY_HD void add(Symmetric<T> word, Value<T> value, int32_t peer) const {
    execute_atomic(word, make_fetch_add(value), peer, false);
  }
  template <AtomicWord T>
  TOKENFERRY_HD T fetch_add(Symmetric<T> word, Value<T> value, int32_t peer) const {
    return execute_atomic(word, make_fetch_add(value), peer);
  }
  template <AtomicWord T>
  TOKENFERRY_HD T compare_swap(Symmetric<T> word, Value<T> expected, Value<T> value, int32_t peer) const {
    return execute_atomic(word, make_compare_swap<T>(value, ~T{0}, expected, ~T{0}), peer);
  }
  template <AtomicWord T>
  TOKENFERRY_HD T fetch_and(Symmetric<T> word, Value<T> value, int32_t peer) const {
    return execute_atomic(word, make_compare_swap<T>(value, ~value), peer);
  }
  template <AtomicWord T>
  TOKENFERRY_HD T fetch_or(Symmetric<T> word, Value<T> value, int32_t peer) const {
    return execute_atomic(word, make_compare_swap(value, value), peer);
  }
  template <AtomicWord T>
  TOKENFERRY_HD T fetch_xor(Symmetric<T> word, Value<T> value, int32_t peer) const {
    return execute_atomic(word, make_fetch_add<T>(value, ~T{0}), peer);
  }

 private:
  friend Self;
  Atomics() = default;

  template <class T>
  TOKENFERRY_HD static uint64_t to_bits(T value) {
    return static_cast<std::make_unsigned_t<T>>(value);
  }
  template <class T>
  TOKENFERRY_HD static Atomic make_fetch_add(T value, T boundaries = 0) {
    return {Atomic::Kind::fetch_add, sizeof(T), to_bits(value), to_bits(boundaries), 0, 0};
  }
  template <class T>
  TOKENFERRY_HD static Atomic make_compare_swap(T value, T mask, T expected = 0, T compare_mask = 0) {
    return {Atomic::Kind::compare_swap, sizeof(T), to_bits(value), to_bits(mask), to_bits(expected),
            to_bits(compare_mask)};
  }
  template <class T>
  TOKENFERRY_HD T execute_atomic(Symmetric<T> word, const Atomic& atomic, int32_t peer,
                                 bool fetching = true) const {
    return static_cast<T>(static_cast<const Self*>(this)->atomic(word, atomic, peer, fetching));
  }
};

}  // namespace tokenferry
