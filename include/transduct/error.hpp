#pragma once

#include <stdexcept>
#include <string>

#include "transduct/export.h"

namespace transduct {

/// The kind of a failure. The values are those of the C `transduct_status`.
enum class ErrorCode {
  invalid_argument = 1,  ///< A wrong shape, length, label, device or option.
  invalid_dtype = 2,
  out_of_memory = 3,
  unsupported = 4,  ///< This build or this machine can't do it.
  runtime = 5,      ///< The system or the device failed.
  cancelled = 6,    ///< An `Observer` asked for it.
};

/// The one exception that the library throws.
class TRANSDUCT_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace transduct
