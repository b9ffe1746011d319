#pragma once

namespace transduct::detail {

enum class InstructionSet { baseline, avx2, avx512, neon };

/// The set that `instruction_set()` names. Throws if TRANSDUCT_ISA asks for one that can't run.
InstructionSet chosen_instruction_set();

/// Whether an x86-64 CPU has the bfloat16 dot product of AVX-512, and that of AMX.
bool has_avx512_bf16();
bool has_amx_bf16();

}  // namespace transduct::detail
