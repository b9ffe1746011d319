// Ends a test program before its first test if TRANSDUCT_ISA names a set that this CPU can't run.
#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>

#include "transduct/device.hpp"
#include "transduct/error.hpp"

namespace {

class InstructionSetCheck : public testing::Environment {
  void SetUp() override {
    try {
      transduct::instruction_set();
    } catch (const transduct::Error& error) {
      std::puts(error.what());
      std::exit(TRANSDUCT_SKIP_STATUS);
    }
  }
};

const testing::Environment* const check =
    testing::AddGlobalTestEnvironment(new InstructionSetCheck);

}  // namespace
