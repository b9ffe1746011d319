#pragma once

namespace transduct::detail::comm {

/// What stands at the far end of the rings to another host. It has a thread, but a caller that
/// waits for a transfer does that thread's work, which saves two wake-ups and a core.
class Carrier {
 public:
  /// Does a round of the work, unless another thread is at it. Returns whether anything moved. The
  /// carrier's thread rests for as long as these calls keep coming.
  virtual bool help() = 0;
  /// The caller is about to sleep, so the thread must take over at once.
  virtual void stop_helping() = 0;

 protected:
  ~Carrier() = default;
};

}  // namespace transduct::detail::comm
