#pragma once

namespace transduct::detail::comm {

/// What stands at the far end of the rings to another host. It has a thread, but a caller that
/// waits for a transfer does that thread's work, which saves two wake-ups and a core.
class Proxy {
 public:
  /// Does a round of the work, unless another thread is at it. Returns whether anything moved. The
  /// proxy's thread rests for as long as these calls keep coming.
  virtual bool progress() = 0;
  /// The caller is about to sleep, so the thread must take over at once.
  virtual void resume_thread() = 0;

 protected:
  ~Proxy() = default;
};

}  // namespace transduct::detail::comm
