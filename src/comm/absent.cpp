// Stands in for send and receive in a build with TRANSDUCT_COMM=OFF, so that programs still link.
#include "comm/absent.hpp"

#include "runtime/errors/fail.hpp"
#include "transduct/communicator.hpp"

namespace transduct {

using detail::comm::fail_as_absent;

void detail::comm::fail_as_absent() {
  fail(ErrorCode::unsupported,
       "this build of transduct has no send and receive, because it was made with "
       "TRANSDUCT_COMM=OFF. Build again with --config-settings=cmake.define.TRANSDUCT_COMM=ON for "
       "pip, or "
       "-DTRANSDUCT_COMM=ON for cmake");
}

Communicator::Communicator(int, int, const std::string&, const CommunicatorOptions&)
    : device_(nullptr) {
  fail_as_absent();
}
Communicator Communicator::from_environment(const CommunicatorOptions&) { fail_as_absent(); }

// No communicator can be made, so the rest is never reached.
Communicator::~Communicator() = default;
const std::string& Communicator::name() const { fail_as_absent(); }
int Communicator::rank() const { fail_as_absent(); }
int Communicator::size() const { fail_as_absent(); }
Device Communicator::device() const { fail_as_absent(); }
std::chrono::duration<double> Communicator::timeout() const { fail_as_absent(); }
void Communicator::send(const void*, std::size_t, DType, int, const Stream&, int) const {
  fail_as_absent();
}
void Communicator::recv(void*, std::size_t, DType, int, const Stream&, int) const {
  fail_as_absent();
}
void Communicator::check() const { fail_as_absent(); }
void Communicator::abort() const { fail_as_absent(); }
void Communicator::close() const { fail_as_absent(); }

struct Communicator::Group::State {};
Communicator::Group::Group(const Communicator&) { fail_as_absent(); }
Communicator::Group::~Group() = default;
void Communicator::Group::send(const void*, std::size_t, DType, int, const Stream&, int) {
  fail_as_absent();
}
void Communicator::Group::recv(void*, std::size_t, DType, int, const Stream&, int) {
  fail_as_absent();
}
void Communicator::Group::submit() { fail_as_absent(); }

}  // namespace transduct
