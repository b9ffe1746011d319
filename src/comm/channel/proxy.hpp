#pragma once

namespace transduct::detail::comm {

/// What the two protocols need of the network. A peer on another host can't map our rings, so a
/// proxy in this process takes the peer's place at their far end, and moves the slots over the
/// network.
///
/// The proxy has a thread. A caller that waits for a transfer does that thread's work itself, which
/// saves two wake-ups and a core.
class Proxy {
 public:
  /// Sends and receives whatever is ready, unless another thread is doing so, and returns whether
  /// anything moved. The proxy's thread pauses for as long as these calls keep coming.
  /// With `flush_acks` it waits for that other thread, and acknowledges every chunk that has
  /// arrived. Otherwise an ack may be held back for a millisecond.
  virtual bool progress(bool flush_acks) = 0;
  /// Makes the proxy's thread take over at once. A caller of `progress` calls this before it
  /// sleeps.
  virtual void resume_thread() = 0;
  /// Whether chunks travel over the channel's own socket, as they do unless UCX carries them. Such
  /// a proxy takes DirectPayloads, and is the only one to read or write that socket.
  virtual bool uses_channel_socket() const = 0;

 protected:
  ~Proxy() = default;
};

}  // namespace transduct::detail::comm
