// Stands in for the UCX transport in a build without UCX.
#include "comm/network/transport.hpp"

namespace transduct::detail::comm {

std::unique_ptr<NetworkTransport> make_ucx_transport() {
  fail(ErrorCode::unsupported,
       "UCX_NET_DEVICES is set, but this build of transduct has no UCX. Unset it to use TCP, or "
       "install UCX (libucx-dev on Debian) and build again");
}

}  // namespace transduct::detail::comm
