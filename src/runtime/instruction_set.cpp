#include "runtime/instruction_set.hpp"

#include <strings.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <cstdlib>
#include <string>
#include <vector>

#include "runtime/errors/fail.hpp"
#include "transduct/device.hpp"

namespace transduct {
namespace {

using detail::InstructionSet;

const char* name_of(InstructionSet set) {
  static constexpr const char* names[] = {"baseline", "avx2", "avx512", "neon"};
  return names[static_cast<int>(set)];
}

/// Narrowest first.
std::vector<InstructionSet> available() {
  std::vector sets{InstructionSet::baseline};
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back(InstructionSet::avx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(InstructionSet::avx512);
  }
#elif defined(__aarch64__)
  sets.push_back(InstructionSet::neon);
#endif
  return sets;
}

InstructionSet choose() {
  const auto sets = available();
  const char* wanted = std::getenv("TRANSDUCT_ISA");
  if (wanted == nullptr || *wanted == '\0') return sets.back();
  std::string names;
  for (const InstructionSet set : sets) {
    if (strcasecmp(wanted, name_of(set)) == 0) return set;
    names.append(names.empty() ? "" : ", ").append(name_of(set));
  }
  detail::fail(ErrorCode::unsupported, "TRANSDUCT_ISA is '", wanted, "', but this CPU runs ",
               names);
}

}  // namespace

InstructionSet detail::chosen_instruction_set() {
  static const InstructionSet chosen = choose();
  return chosen;
}

#if defined(__x86_64__)
bool detail::has_avx512_bf16() { return __builtin_cpu_supports("avx512bf16"); }

// Clang before 19 has no name for it in __builtin_cpu_supports.
bool detail::has_amx_bf16() {
  static const bool found = [] {
    constexpr unsigned extended_features = 7, amx_bf16_bit = 1U << 22;
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    __get_cpuid_count(extended_features, 0, &eax, &ebx, &ecx, &edx);
    return (edx & amx_bf16_bit) != 0;
  }();
  return found;
}
#endif

const char* instruction_set() { return name_of(detail::chosen_instruction_set()); }

}  // namespace transduct
