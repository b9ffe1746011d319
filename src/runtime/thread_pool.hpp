#pragma once

namespace transduct::detail::host {

/// Our own `ParallelFor`: runs `body(argument)` on the caller and `count - 1` workers.
/// Workers start on first need, anew in the child of a fork. Concurrent callers take turns.
/// A call that is cancelled before its turn (see observation.hpp) runs nothing.
void run_on_own_threads(void* unused_context, int count, void (*body)(void*), void* argument);

}  // namespace transduct::detail::host
