// Tests the XSCALE descriptor format against byte patterns derived from its specification.
#include "tokenferry/kernel/detail/xscale.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <format>
#include <string>

namespace tokenferry::test {
namespace {

using Verb = WorkRequest::Verb;
constexpr auto kAdd = Atomic::Kind::fetch_add;
constexpr auto kSwap = Atomic::Kind::compare_swap;

// Formats `entry` in groups of four bytes, omitting trailing groups of zeros.
template <class T>
std::string format_hex(const T& entry) {
  std::array<uint8_t, sizeof(T)> bytes{};
  std::memcpy(bytes.data(), &entry, sizeof(T));
  std::string digits;
  for (size_t i = 0; i < bytes.size(); ++i) {
    digits += std::format("{}{:02x}", i % 4 == 0 ? " " : "", bytes[i]);
  }
  while (digits.ends_with(" 00000000")) digits.resize(digits.size() - 9);
  return digits.substr(1);
}

WorkRequest make_atomic_request(const Atomic& atomic) {
  return {.verb = Verb::atomic, .signalled = true, .bytes = atomic.bytes, .atomic = atomic};
}

TEST(Xscale, EncodesAndDecodesEveryOpcode) {
  constexpr uint64_t kA = 0xa1a2a3a4a5a6a7a8, kB = 0xb1b2b3b4b5b6b7b8, kC = 0xc1c2c3c4c5c6c7c8,
                     kD = 0xd1d2d3d4d5d6d7d8;
  struct Case {
    WorkRequest work;
    std::string control, length, operands;
  };
  const Case cases[] = {
      {{.verb = Verb::write, .bytes = 0x01020304}, "01100000 04030201 00000000 00801a09", "04030201", ""},
      {{.verb = Verb::write, .fenced = true, .bytes = 8},
       "01100000 08000000 00000000 08801a09",
       "08000000",
       ""},
      {{.verb = Verb::read, .signalled = true, .bytes = 256},
       "02100000 00010000 00000000 02801a09",
       "00010000",
       ""},
      {make_atomic_request({kSwap, 8, kA, UINT64_MAX, kB, UINT64_MAX}), "1a180000 08000000 00000000 06801a09",
       "08000000", " a1a2a3a4 a5a6a7a8 b1b2b3b4 b5b6b7b8"},
      {make_atomic_request({kAdd, 8, kA, 0, 0, 0}), "1b180000 08000000 00000000 06801a09", "08000000",
       " a1a2a3a4 a5a6a7a8"},
      {make_atomic_request({kSwap, 8, kA, kC, kB, kD}), "1f200000 08000000 00000000 06801a09", "08000000",
       " a1a2a3a4 a5a6a7a8 b1b2b3b4 b5b6b7b8 c1c2c3c4 c5c6c7c8 d1d2d3d4 d5d6d7d8"},
      {make_atomic_request({kAdd, 8, kA, kB, 0, 0}), "20180000 08000000 00000000 06801a09", "08000000",
       " a1a2a3a4 a5a6a7a8 b1b2b3b4 b5b6b7b8"},
      {make_atomic_request({kSwap, 4, kA >> 32, kC >> 32, kB >> 32, kD >> 32}),
       "21180000 04000000 00000000 06801a09", "04000000", " a1a2a3a4 b1b2b3b4 c1c2c3c4 d1d2d3d4"},
      {make_atomic_request({kAdd, 4, kA >> 32, kB >> 32, 0, 0}), "22180000 04000000 00000000 06801a09",
       "04000000", " a1a2a3a4 b1b2b3b4"}};
  constexpr uint64_t kIndex = (uint64_t{5} << 17) + 0x1235;  // its id is 0x91a8
  for (auto [work, control, length, operands] : cases) {
    work.remote = {0x11223344, 0x5152535455565758};
    work.local = {0x66778899, 0x7172737475767778};
    Xscale::SendEntry entry{};
    Xscale::encode(entry, work, kIndex);
    EXPECT_EQ(format_hex(entry),
              std::format("{0} {1} 44332211 58575655 54535251 {1} 99887766 78777675 74737271{2}", control,
                          length, operands));

    WorkRequest decoded;
    ASSERT_TRUE(Xscale::decode(entry, kIndex, decoded));
    Xscale::SendEntry reencoded{};
    Xscale::encode(reencoded, decoded, kIndex);
    EXPECT_EQ(format_hex(reencoded), format_hex(entry));
    EXPECT_FALSE(Xscale::decode(entry, kIndex + 1, decoded));
  }
}

TEST(Xscale, CompletionOwnerBitTogglesOnWraparound) {
  Xscale::SendEntry sent{};
  Xscale::encode(sent, {.verb = Verb::read, .bytes = 0x0304}, 0x1235);
  Xscale::CompletionEntry entry{};
  Xscale::clear(entry, 3, 16);
  EXPECT_EQ(format_hex(entry), "00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000080");
  EXPECT_FALSE(Xscale::is_complete(entry, 3, 16));

  Xscale::complete(entry, 3, 16, 0x7abc, {Status::remote_access_error, 0x21235}, sent);
  EXPECT_EQ(format_hex(entry), "a5bc7a00 00000000 04030000 00000000 00000000 00000000 02801a09");
  EXPECT_TRUE(Xscale::is_complete(entry, 3, 16));
  EXPECT_FALSE(Xscale::is_complete(entry, 19, 16));
  EXPECT_EQ(Xscale::decode_completion(entry, 0x1fff0).entry, 0x21235);
  EXPECT_EQ(Xscale::decode_completion(entry, 0x1fff0).status, Status::remote_access_error);

  Xscale::complete(entry, 19, 16, 1, {Status::ok, 0}, sent);
  EXPECT_EQ(format_hex(entry), "00010000 00000000 04030000 00000000 00000000 00000000 02000000 00000080");
}

TEST(Xscale, EncodesAndDecodesDoorbells) {
  EXPECT_EQ(format_hex(Xscale::encode_send_doorbell(0xabcd, (1 << 18) + 0x12345)), "281aa979 15000000");
  EXPECT_EQ(format_hex(Xscale::encode_completion_doorbell(0xabcd, (1 << 23) + 0x12345)), "452381e6 55000000");
  EXPECT_EQ(Xscale::decode_send_doorbell(Xscale::encode_send_doorbell(7, (1 << 18) + 2), (1 << 18) - 3),
            (1 << 18) + 2);
  EXPECT_EQ(
      Xscale::decode_completion_doorbell(Xscale::encode_completion_doorbell(7, (1 << 23) + 2), (1 << 23) - 3),
      (1 << 23) + 2);
}

}  // namespace
}  // namespace tokenferry::test
