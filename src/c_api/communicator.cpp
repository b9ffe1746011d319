#include "transduct/c/communicator.h"

#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "c_api/sized.hpp"
#include "transduct/communicator.hpp"

using namespace transduct;
using namespace transduct::detail;

struct transduct_comm_s {
  struct OpenGroup {
    explicit OpenGroup(const Communicator& communicator) : group(communicator) {}
    Communicator::Group group;
    int depth = 0;
  };

  explicit transduct_comm_s(Communicator made) : communicator(std::move(made)) {}

  /// The group that this thread has started and not ended, or null.
  OpenGroup* open_group() {
    if (open_groups == 0) return nullptr;
    const std::lock_guard held(mutex);
    const auto found = groups.find(std::this_thread::get_id());
    return found != groups.end() ? &found->second : nullptr;
  }

  Communicator communicator;
  std::mutex mutex;
  std::map<std::thread::id, OpenGroup> groups;
  std::atomic<std::size_t> open_groups{0};
};

namespace {

CommunicatorOptions options_of(const transduct_comm_options* given) {
  CommunicatorOptions options;
  if (given == nullptr) return options;
  const transduct_comm_options fields = read_sized(given, "options");
  if (fields.name != nullptr) options.name = fields.name;
  if (fields.token != nullptr) options.token = fields.token;
  if (fields.timeout != 0) options.timeout = std::chrono::duration<double>(fields.timeout);
  options.device = from_c(fields.device);
  return options;
}

/// Gives `call` this thread's open group, or else the communicator.
template <class Call>
transduct_status route(transduct_comm comm, const Call& call) {
  return guarded([&] {
    if (auto* open = present(comm, "comm").open_group()) return call(open->group);
    call(comm->communicator);
  });
}

}  // namespace

transduct_status transduct_comm_create(int32_t rank, int32_t size, const char* rendezvous,
                                       const transduct_comm_options* options,
                                       transduct_comm* comm) {
  return guarded([&] {
    auto& result = present(comm, "comm");
    require(rendezvous != nullptr, "rendezvous is null");
    result = new transduct_comm_s(Communicator(rank, size, rendezvous, options_of(options)));
  });
}

transduct_status transduct_comm_create_from_environment(const transduct_comm_options* options,
                                                        transduct_comm* comm) {
  return guarded([&] {
    auto& result = present(comm, "comm");
    result = new transduct_comm_s(Communicator::from_environment(options_of(options)));
  });
}

transduct_status transduct_comm_destroy(transduct_comm comm) {
  const std::unique_ptr<transduct_comm_s> owner(comm);
  return guarded([&] {
    if (owner) owner->communicator.close();
  });
}

const char* transduct_comm_name(transduct_comm comm) {
  return comm != nullptr ? comm->communicator.name().c_str() : nullptr;
}

int32_t transduct_comm_rank(transduct_comm comm) {
  return comm != nullptr ? comm->communicator.rank() : -1;
}

int32_t transduct_comm_size(transduct_comm comm) {
  return comm != nullptr ? comm->communicator.size() : 0;
}

transduct_device transduct_comm_device(transduct_comm comm) {
  const Device device = comm != nullptr ? comm->communicator.device() : Device::cpu();
  return {static_cast<transduct_device_type>(device.type), device.index};
}

double transduct_comm_timeout(transduct_comm comm) {
  return comm != nullptr ? comm->communicator.timeout().count() : 0;
}

transduct_status transduct_comm_check(transduct_comm comm) {
  return guarded([&] { present(comm, "comm").communicator.check(); });
}

transduct_status transduct_comm_abort(transduct_comm comm) {
  return guarded([&] { present(comm, "comm").communicator.abort(); });
}

transduct_status transduct_send(const void* buffer, size_t count, transduct_dtype dtype,
                                int32_t dest_rank, transduct_comm comm, transduct_stream stream) {
  return transduct_send_tagged(buffer, count, dtype, dest_rank, 0, comm, stream);
}

transduct_status transduct_recv(void* buffer, size_t count, transduct_dtype dtype,
                                int32_t source_rank, transduct_comm comm, transduct_stream stream) {
  return transduct_recv_tagged(buffer, count, dtype, source_rank, 0, comm, stream);
}

transduct_status transduct_send_tagged(const void* buffer, size_t count, transduct_dtype dtype,
                                       int32_t dest_rank, int32_t tag, transduct_comm comm,
                                       transduct_stream stream) {
  return route(comm, [&](auto& target) {
    target.send(buffer, count, static_cast<DType>(dtype), dest_rank, from_c(stream), tag);
  });
}

transduct_status transduct_recv_tagged(void* buffer, size_t count, transduct_dtype dtype,
                                       int32_t source_rank, int32_t tag, transduct_comm comm,
                                       transduct_stream stream) {
  return route(comm, [&](auto& target) {
    target.recv(buffer, count, static_cast<DType>(dtype), source_rank, from_c(stream), tag);
  });
}

transduct_status transduct_group_start(transduct_comm comm) {
  return guarded([&] {
    const std::lock_guard held(present(comm, "comm").mutex);
    const auto entry =
        comm->groups.try_emplace(std::this_thread::get_id(), comm->communicator).first;
    ++entry->second.depth;
    comm->open_groups = comm->groups.size();
  });
}

transduct_status transduct_group_end(transduct_comm comm) {
  return guarded([&] {
    auto* open = present(comm, "comm").open_group();
    require(open != nullptr, "transduct_group_end: this thread has started no group");
    --open->depth;
    if (open->depth > 0) return;
    std::unique_lock held(comm->mutex);
    const auto ended = comm->groups.extract(std::this_thread::get_id());
    comm->open_groups = comm->groups.size();
    held.unlock();
    ended.mapped().group.submit();
  });
}
