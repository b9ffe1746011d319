#include "emulator/fiber.hpp"

#include <algorithm>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

// Pushes the registers that a call must preserve, and pops those of another stack.
extern "C" void switch_stack(void** save, void* load);
asm(R"(
  .pushsection .text
  .globl switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {
namespace {

Fiber* running = nullptr;
const void* caller_stack = nullptr;
std::size_t caller_stack_size = 0;

// ASan must be told which stack is in use.
#ifdef __SANITIZE_ADDRESS__
const auto leave = __sanitizer_start_switch_fiber;
const auto arrive = __sanitizer_finish_switch_fiber;
#else
void leave(void**, const void*, std::size_t) {}
void arrive(void*, const void**, std::size_t*) {}
#endif

}  // namespace

Fiber::Fiber(void (*entry)()) : entry_(entry), stack_(new std::byte[stack_size]) {
  // Six registers, where to return to, and the slot that a call to `start` would have pushed.
  constexpr int registers = 6, slots = registers + 2;
  void** frame = reinterpret_cast<void**>(stack_.get() + stack_size) - slots;
  std::fill_n(frame, slots, nullptr);
  frame[registers] = reinterpret_cast<void*>(start);
  own_ = static_cast<void*>(frame);
}

void Fiber::start() {
  arrive(nullptr, &caller_stack, &caller_stack_size);
  running->entry_();
}

void Fiber::resume() {
  void* state = nullptr;
  running = this;
  leave(&state, stack_.get(), stack_size);
  switch_stack(&caller_, own_);
  arrive(state, nullptr, nullptr);
}

void Fiber::suspend() {
  void* state = nullptr;
  leave(&state, caller_stack, caller_stack_size);
  switch_stack(&own_, caller_);
  arrive(state, &caller_stack, &caller_stack_size);
}

}  // namespace emulator
