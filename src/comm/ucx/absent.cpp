// Stands in for the proxy in a build without UCX.
#include "comm/ucx/network_proxy.hpp"

namespace transduct::detail::comm {

std::unique_ptr<NetworkProxy> NetworkProxy::start(const Address&) {
  fail(ErrorCode::unsupported,
       "ranks on different hosts need UCX, and this build of transduct has none: install it "
       "(libucx-dev on Debian) and build again");
}

}  // namespace transduct::detail::comm
