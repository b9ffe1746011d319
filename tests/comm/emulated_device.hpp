#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <string>
#include <thread>

#include "comm/device/copier.hpp"
#include "runtime/os/descriptor.hpp"

/// A device made of host streams, so that the tests run the CUDA transport's protocol: copies end
/// later on a private stream, users' streams only write and await words, and staging can be
/// imported only while its owner has it.
class EmulatedDevice final : public transduct::detail::comm::Accelerator {
  using Copy = transduct::detail::comm::Copy;
  using Descriptor = transduct::detail::os::Descriptor;
  using SharedMemory = transduct::detail::os::SharedMemory;
  using Stream = transduct::Stream;

 public:
  /// The one copier of this process.
  static transduct::detail::comm::Copier& copier() {
    static auto& made = *new transduct::detail::comm::Copier(std::make_unique<EmulatedDevice>());
    return made;
  }

  /// The allocations and imports that this process holds.
  static std::size_t mappings() {
    return dynamic_cast<EmulatedDevice&>(copier().accelerator()).mappings_.size();
  }

  transduct::Device device() const override { return transduct::Device::cpu(); }

  std::byte* allocate(std::size_t bytes, Handle& handle) override {
    auto memory = std::make_unique<SharedMemory>(bytes);
    const std::string path =
        "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(memory->descriptor());
    std::memcpy(handle.data(), path.c_str(), path.size() + 1);
    return keep(std::move(memory));
  }

  std::byte* import(const Handle& handle, std::size_t bytes) override {
    const int file = open(reinterpret_cast<const char*>(handle.data()), O_RDWR);
    Descriptor owner(transduct::detail::os::checked(file, "import"));
    return keep(std::make_unique<SharedMemory>(std::move(owner), bytes));
  }

  void free(std::byte* memory) noexcept override {
    std::memset(memory, 0xdd, mappings_[memory]->size());
    mappings_.erase(memory);
  }
  void unimport(std::byte* memory) noexcept override { mappings_.erase(memory); }
  std::byte* pin(void* memory, std::size_t) override { return static_cast<std::byte*>(memory); }
  void unpin(void*) noexcept override {}

  void copy(const Copy& copy) override {
    copies_.launch([copy] {
      if (copy.layout == nullptr) return copy_on_host(copy);
      // Word by word, as the kernel does it.
      const std::size_t word = copy.layout->word;
      for (std::size_t at = 0; at < copy.bytes; at += word) {
        const auto index = static_cast<std::int64_t>((copy.offset + at) / word);
        std::byte* strided = copy.array + copy.layout->offset_of(index);
        std::memcpy(copy.sending ? copy.slot + at : strided,
                    copy.sending ? strided : copy.slot + at, word);
      }
    });
  }

  const Stream& copy_stream() const override { return copies_; }
  const Stream& default_stream() const override { return default_; }
  void check_stream(const Stream&) const override {}

  void signal(const Stream& stream, std::byte* word, std::uint64_t value) override {
    stream.launch([=] { atomic(word) = value; });
  }

  void await(const Stream& stream, std::byte* word, std::uint64_t value) override {
    stream.launch([=] {
      while (atomic(word) < value) std::this_thread::sleep_for(std::chrono::microseconds(20));
    });
  }

 private:
  static std::atomic<std::uint64_t>& atomic(std::byte* word) {
    return *reinterpret_cast<std::atomic<std::uint64_t>*>(word);
  }

  std::byte* keep(std::unique_ptr<SharedMemory> memory) {
    std::byte* data = memory->data();
    mappings_[data] = std::move(memory);
    return data;
  }

  Stream copies_{transduct::Device::cpu()};
  Stream default_{transduct::Device::cpu()};
  std::map<std::byte*, std::unique_ptr<SharedMemory>> mappings_;
};
