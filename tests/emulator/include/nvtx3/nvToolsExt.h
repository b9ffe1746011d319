// Stands in for NVTX, and keeps what it is told: each range's name, and null at its end.
#pragma once

#include <vector>

namespace emulator {
inline std::vector<const char*> nvtx_calls;
}

inline void nvtxRangePushA(const char* name) { emulator::nvtx_calls.push_back(name); }
inline void nvtxRangePop() { emulator::nvtx_calls.push_back(nullptr); }
