// Creates and maps shared-memory segments, and commits and releases their pages.
#include "memory/segment.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <format>
#include <map>
#include <mutex>

#include "memory/memory_limits.hpp"
#include "tokenferry/error.hpp"

namespace tokenferry::internal {
namespace {

flock make_liveness_lock(int rank) {
  flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

[[noreturn]] void throw_out_of_memory(int64_t bytes, std::string_view reason) {
  throw OutOfMemory(
      std::format("the heaps of this host's ranks need {} bytes, but {}, or lower max_tokens, max_in_flight "
                  "or pool_bytes",
                  bytes, reason));
}

}  // namespace

FileDescriptor Segment::create(int64_t bytes) {
  // Beyond `ulimit -f`, ftruncate would terminate the process with SIGXFSZ.
  if (const MemoryLimit memory_limit = get_tightest_limit(); bytes > memory_limit.free_bytes)
    throw_out_of_memory(bytes, memory_limit.description);
  FileDescriptor file(check_syscall(::memfd_create("tokenferry", MFD_CLOEXEC), "memfd_create"));
  check_syscall(::fchmod(file.get(), 0), "fchmod");  // prevents reopening it through /proc
  check_syscall(::ftruncate(file.get(), bytes), "ftruncate");
  if (is_strict_overcommit() && TEMP_FAILURE_RETRY(::fallocate(file.get(), 0, 0, bytes)) < 0)
    throw_out_of_memory(bytes, get_tightest_limit().description);
  return file;
}

std::shared_ptr<Segment> Segment::map(FileDescriptor file) {
  static std::map<ino_t, std::weak_ptr<Segment>> mapped;

  struct stat status{};
  check_syscall(::fstat(file.get(), &status), "fstat");
  const std::lock_guard lock(get_fork_mutex());
  std::erase_if(mapped, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Segment> segment = mapped[status.st_ino].lock();
  if (!segment) mapped[status.st_ino] = segment = std::make_shared<Segment>(std::move(file), status.st_size);
  return segment;
}

Segment::Segment(FileDescriptor file, int64_t bytes)
    : file_(std::move(file)),
      base_(static_cast<std::byte*>(
          ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file_.get(), 0))) {
  if (base_ == MAP_FAILED) {
    const std::string error = std::generic_category().message(errno);
    const MemoryLimit memory_limit = get_address_space_limit();
    throw_out_of_memory(bytes, bytes > memory_limit.free_bytes
                                   ? memory_limit.description
                                   : std::format("mmap failed ({}): hold fewer exchanges", error));
  }
  ::madvise(base_, bytes, MADV_DONTDUMP);  // a core dump would commit every page
  mapping_ = std::make_shared<Mapping>(ByteRange(base_, bytes));
}

Segment::~Segment() { mapping_->close(); }

// Not fallocate: UCX intercepts madvise, and so invalidates its RDMA registrations of these pages.
void Segment::discard(ByteRange range) {
  if (const ByteRange pages = round_in_to_pages(range); !pages.empty() && !is_strict_overcommit())
    ::madvise(pages.data(), pages.size(), MADV_REMOVE);
}

void Segment::make_private(ByteRange range) {
  if (::mmap(range.data(), range.size(), PROT_READ | PROT_WRITE,
             MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) == MAP_FAILED)
    throw_out_of_memory(std::ssize(range), get_tightest_limit().description);
  ::madvise(range.data(), range.size(), MADV_DONTDUMP);
  ::madvise(range.data(), range.size(), MADV_NOHUGEPAGE);  // or a small result could keep a huge page
}

void Segment::discard_private(ByteRange range) {
  if (const ByteRange pages = round_in_to_pages(range); !pages.empty())
    ::madvise(pages.data(), pages.size(), MADV_DONTNEED);
}

void Segment::lock_liveness(int rank) const {
  flock lock = make_liveness_lock(rank);
  check_syscall(::fcntl(file_.get(), F_SETLK, &lock), "fcntl");
}

bool Segment::is_alive(int rank) const {
  flock lock = make_liveness_lock(rank);
  // Unlike F_GETLK, this also sees the locks of this process.
  return ::fcntl(file_.get(), F_OFD_GETLK, &lock) < 0 || lock.l_type != F_UNLCK;
}

}  // namespace tokenferry::internal
