// A sparse memfd that holds the heaps of all ranks of a host, contiguously.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/posix.hpp"
#include "memory/mapping.hpp"

namespace tokenferry::internal {

// The alignment of heaps and of reclaimed ranges. It is a multiple of every page size.
inline constexpr int64_t kChunkBytes = int64_t{256} << 10;

class Segment {
 public:
  static FileDescriptor create(int64_t bytes);
  // Ranks that are threads of one process get the same mapping, so that ThreadSanitizer sees their accesses.
  static std::shared_ptr<Segment> map(FileDescriptor file);

  Segment(FileDescriptor file, int64_t bytes);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  std::byte* base() const { return base_; }

  const std::shared_ptr<Mapping>& mapping() const { return mapping_; }

  // Releases the pages that lie entirely within `range`. Their contents are lost.
  static void discard(ByteRange range);
  // Replaces the pages of `range`, which starts at a page, by zeroed memory that only this process sees.
  static void make_private(ByteRange range);
  // Like discard(), after make_private().
  static void discard_private(ByteRange range);

  // A rank signals liveness with a record lock on one byte. The kernel releases the lock however the process
  // terminates; children do not inherit it, and it is visible across PID namespaces.
  void lock_liveness(int rank) const;
  bool is_alive(int rank) const;

 private:
  FileDescriptor file_;
  std::byte* base_;
  std::shared_ptr<Mapping> mapping_;
};

}  // namespace tokenferry::internal
