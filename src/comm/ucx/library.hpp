#pragma once

#include <dlfcn.h>
#include <ucp/api/ucp.h>

#include <csignal>
#include <iterator>

#include "runtime/errors/fail.hpp"

namespace transduct::detail::comm {

/// The functions of UCX that we call. The library is loaded on first use, so that transduct runs
/// where UCX is not installed.
class Ucx {
  static void* load() {
    // As it loads, UCX installs handlers for these signals, as debugging aids. The program's own
    // handlers are put back afterwards.
    constexpr int signals[] = {SIGHUP, SIGILL, SIGBUS, SIGFPE, SIGSEGV};
    struct sigaction actions[std::size(signals)] = {};
    for (std::size_t i = 0; i < std::size(signals); ++i)
      sigaction(signals[i], nullptr, &actions[i]);
    void* library = dlopen("libucp.so.0", RTLD_NOW);
    if (library == nullptr) {
      fail(ErrorCode::unsupported,
           "UCX_NET_DEVICES is set, but UCX (libucx0 on Debian) can't be loaded. Unset it to use "
           "TCP: ",
           dlerror());
    }
    for (std::size_t i = 0; i < std::size(signals); ++i)
      sigaction(signals[i], &actions[i], nullptr);
    return library;
  }

  void* find(const char* name) const {
    void* function = dlsym(library_, name);
    if (function == nullptr) fail(ErrorCode::unsupported, "this UCX is too old: it has no ", name);
    return function;
  }

  void* library_ = load();

 public:
  static const Ucx& get() {
    static const Ucx loaded;
    return loaded;
  }

  void check(ucs_status_t status, const char* call) const {
    if (status != UCS_OK) fail(ErrorCode::runtime, call, " failed: ", ucs_status_string(status));
  }

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define TRANSDUCT_UCX(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(find(#name))
  // NOLINTEND(bugprone-macro-parentheses)
  TRANSDUCT_UCX(ucs_status_string);
  TRANSDUCT_UCX(ucp_get_version);
  TRANSDUCT_UCX(ucp_config_read);
  TRANSDUCT_UCX(ucp_config_modify);
  TRANSDUCT_UCX(ucp_config_release);
  TRANSDUCT_UCX(ucp_init_version);
  TRANSDUCT_UCX(ucp_cleanup);
  TRANSDUCT_UCX(ucp_worker_create);
  TRANSDUCT_UCX(ucp_worker_destroy);
  TRANSDUCT_UCX(ucp_worker_get_address);
  TRANSDUCT_UCX(ucp_worker_release_address);
  TRANSDUCT_UCX(ucp_worker_get_efd);
  TRANSDUCT_UCX(ucp_worker_arm);
  TRANSDUCT_UCX(ucp_worker_progress);
  TRANSDUCT_UCX(ucp_ep_create);
  TRANSDUCT_UCX(ucp_ep_close_nbx);
  TRANSDUCT_UCX(ucp_tag_send_nbx);
  TRANSDUCT_UCX(ucp_tag_recv_nbx);
  TRANSDUCT_UCX(ucp_tag_recv_request_test);
  TRANSDUCT_UCX(ucp_request_check_status);
  TRANSDUCT_UCX(ucp_request_cancel);
  TRANSDUCT_UCX(ucp_request_free);
#undef TRANSDUCT_UCX
};

}  // namespace transduct::detail::comm
