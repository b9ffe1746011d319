#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "memory/device_pool.hpp"
#include "runtime/errors/fail.hpp"

#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif

namespace transduct::detail {
namespace {

class HostPages final : public Pages {
 public:
  explicit HostPages(std::size_t page_size) : page_size_(page_size) {}

  std::size_t page_size() const override { return page_size_; }

  std::byte* reserve(std::size_t bytes) override {
    // Take a huge page more than asked, and cut both ends so that the start is aligned.
    void* mapping = mmap(nullptr, bytes + huge_page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return nullptr;
    const std::size_t head = padding(mapping, huge_page);
    std::byte* aligned = static_cast<std::byte*>(mapping) + head;
    if (head > 0) munmap(mapping, head);
    munmap(aligned + bytes, huge_page - head);
    if (page_size_ == huge_page) madvise(aligned, bytes, MADV_HUGEPAGE);
    return aligned;
  }

  void unreserve(std::byte* address, std::size_t bytes) override { munmap(address, bytes); }
  bool unreserves_parts() const override { return true; }

  bool map(std::byte* address, std::size_t bytes) override {
    return mprotect(address, bytes, PROT_READ | PROT_WRITE) == 0;
  }

  void unmap(std::byte* address, std::size_t bytes) override {
    madvise(address, bytes, MADV_DONTNEED);
    mprotect(address, bytes, PROT_NONE);
  }

  // The new address has no memory until it is touched, which is after the move.
  bool begin_moves(std::span<const Move> moves) override {
    return map(moves.front().to, moves.size() * page_size_);
  }

  void finish_moves(std::vector<Move> moves, const Stream& stream) override {
    stream.launch([moves = std::move(moves), size = page_size_] {
      for (const Move move : moves) {
        // The pages are free, so one that can't move is dropped, and a new one faults in.
        if (!move_host_page(move, size)) madvise(move.from, size, MADV_DONTNEED);
      }
    });
  }

 private:
  std::size_t page_size_;
};

}  // namespace

bool move_host_page(Pages::Move move, std::size_t page_size) {
  // DONTUNMAP (Linux 5.7) leaves no hole at `from` for another thread's mmap to land in.
  const long flags = MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP;
  // Not libc's mremap: UCX 1.13 replaces it by one that loses the last argument, and so moves the
  // page over whatever is at an arbitrary address.
  if (syscall(SYS_mremap, move.from, page_size, page_size, flags, move.to) != -1) return true;
  // mremap fails if, for instance, the user's madvise or mlock has split the page. Linux may have
  // unmapped `to` before it found that out, so map it again.
  const int anew = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
  if (mmap(move.to, page_size, PROT_READ | PROT_WRITE, anew, -1, 0) == MAP_FAILED) {
    fail(ErrorCode::out_of_memory, "out of memory on cpu: a page could not be moved");
  }
  return false;
}

std::unique_ptr<Pages> make_host_pages(std::size_t limit) {
  return std::make_unique<HostPages>(granule_for(limit, sysconf(_SC_PAGESIZE)));
}

}  // namespace transduct::detail
