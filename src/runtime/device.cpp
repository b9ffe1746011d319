#include "transduct/device.hpp"

#include "runtime/backend.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct {

std::string to_string(Device device) {
  return device.is_cuda() ? "cuda:" + std::to_string(device.index) : "cpu";
}

void detail::check_device(Device device) {
  if (device.is_cuda()) return cuda::check_device(device.index);
  require(device == Device::cpu(), "device of type ", static_cast<int>(device.type), " and index ",
          device.index, " is neither the CPU nor a CUDA device");
}

}  // namespace transduct
