#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <string>
#include <thread>

#include "comm/device/device_context.hpp"
#include "runtime/os/descriptor.hpp"

/// A device made of host streams, so that the tests run the CUDA transport's protocol: kernels run
/// later on private streams, users' streams only write and await words, and staging can be imported
/// only while its owner has it. As on a real device, getting or releasing memory waits for all
/// queued work and blocks every other thread's calls meanwhile.
class EmulatedDevice final : public transduct::detail::comm::Accelerator {
  using CopyJob = transduct::detail::comm::CopyJob;
  using CopyCommand = transduct::detail::comm::CopyCommand;
  using Descriptor = transduct::detail::os::Descriptor;
  using SharedMemory = transduct::detail::os::SharedMemory;
  using Stream = transduct::Stream;

 public:
  /// The one DeviceContext of this process.
  static transduct::detail::comm::DeviceContext& device_context() {
    static auto& made =
        *new transduct::detail::comm::DeviceContext(std::make_unique<EmulatedDevice>());
    return made;
  }

  /// The allocations and imports that this process holds.
  static std::size_t mappings() {
    return dynamic_cast<EmulatedDevice&>(device_context().accelerator()).mappings_.size();
  }

  /// What loading a kernel or `cudaFree` does: it waits for all the work on the device, and no
  /// other call to the driver gets through meanwhile.
  static void block_the_driver() {
    dynamic_cast<EmulatedDevice&>(device_context().accelerator()).drain();
  }

  transduct::Device device() const override { return transduct::Device::cpu(); }

  std::byte* allocate(std::size_t bytes, Handle& handle) override {
    drain();
    auto memory = std::make_unique<SharedMemory>(bytes);
    const std::string path =
        "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(memory->descriptor());
    std::memcpy(handle.data(), path.c_str(), path.size() + 1);
    return keep(std::move(memory));
  }

  std::byte* import(const Handle& handle, std::size_t bytes) override {
    drain();
    const int file = open(reinterpret_cast<const char*>(handle.data()), O_RDWR);
    Descriptor owner(transduct::detail::os::checked(file, "import"));
    return keep(std::make_unique<SharedMemory>(std::move(owner), bytes));
  }

  void free(std::byte* memory) noexcept override {
    drain();
    std::memset(memory, 0xdd, mappings_[memory]->size());
    mappings_.erase(memory);
  }
  void unimport(std::byte* memory) noexcept override {
    drain();
    mappings_.erase(memory);
  }
  std::byte* pin(void* memory, std::size_t) override {
    drain();
    return static_cast<std::byte*>(memory);
  }
  void unpin(void*) noexcept override { drain(); }

  Stream make_copy_stream() override {
    const std::lock_guard held(driver_);
    return Stream(transduct::Device::cpu());
  }

  void copy(const Stream& stream, const CopyJob& job) override {
    queue(stream, [job] { follow_commands(job); });
  }

  const Stream& default_stream() const override { return default_; }
  void check_stream(const Stream&) const override {}

  void signal(const Stream& stream, std::byte* word, std::uint64_t value) override {
    queue(stream, [=] { atomic(word) = value; });
  }

  void await(const Stream& stream, std::byte* word, std::uint64_t value) override {
    queue(stream, [=] {
      while (atomic(word) < value) pause();
    });
  }

 private:
  static std::atomic<std::uint64_t>& atomic(std::byte* word) {
    return *reinterpret_cast<std::atomic<std::uint64_t>*>(word);
  }

  /// The copy kernel, with one thread for all its workers.
  static void follow_commands(const CopyJob& job) {
    using namespace transduct::detail::comm;
    std::uint64_t chunk = load_shared(job.buffer->copied[0]);
    for (CopyCommand command{}; command.offset + command.bytes != job.bytes;) {
      const Instruction instruction = instruction_for(job, chunk, command);
      if (instruction == Instruction::stop) return;
      if (instruction == Instruction::wait) {
        pause();
        continue;
      }
      copy_chunk(job, command);
      ++chunk;
      for (std::uint64_t& copied : job.buffer->copied) store_shared(copied, chunk);
    }
  }

  static void copy_chunk(const CopyJob& job, const CopyCommand& command) {
    const bool strided = job.layout.dimensions > 0;
    const std::size_t piece = strided ? job.layout.word : command.bytes;
    for (std::size_t at = 0; at < command.bytes; at += piece) {
      auto offset = static_cast<std::int64_t>(command.offset + at);
      if (strided) offset = job.layout.offset_of(offset / job.layout.word);
      std::byte* const in_array = job.array + offset;
      std::byte* const in_slot = command.slot + at;
      std::memcpy(job.sending ? in_slot : in_array, job.sending ? in_array : in_slot, piece);
    }
  }

  void queue(const Stream& stream, std::function<void()> work) {
    const std::lock_guard held(driver_);
    ++unfinished_;
    stream.launch([this, work = std::move(work)] {
      work();
      --unfinished_;
    });
  }

  void drain() {
    const std::lock_guard held(driver_);
    while (unfinished_ > 0) pause();
  }

  static void pause() { std::this_thread::sleep_for(std::chrono::microseconds(20)); }

  std::byte* keep(std::unique_ptr<SharedMemory> memory) {
    std::byte* data = memory->data();
    mappings_[data] = std::move(memory);
    return data;
  }

  std::mutex driver_;
  std::atomic<int> unfinished_{0};
  Stream default_{transduct::Device::cpu()};
  std::map<std::byte*, std::unique_ptr<SharedMemory>> mappings_;
};
