#include "message.hpp"

#include <algorithm>
#include <climits>
#include <string_view>

#include "gil.hpp"
#include "runtime/errors/fail.hpp"

namespace transduct::python {
namespace {

namespace comm = detail::comm;

comm::Element element_of(const char* verb, nb::dlpack::dtype dtype, nb::handle name) {
  const auto* found = std::ranges::find_if(comm::elements, [&](const comm::ElementType& type) {
    if (dtype.bits != CHAR_BIT * type.size || dtype.lanes != 1) return false;
    return name.is_none() ? dtype.code == type.dlpack_code
                          : std::string_view(nb::cast<const char*>(name)) == type.name;
  });
  if (found != std::end(comm::elements)) return found - comm::elements;
  if (name.is_none()) {
    detail::fail(ErrorCode::invalid_dtype, verb, ": array has a dtype of ", +dtype.bits,
                 " bits and DLPack code ", +dtype.code, ", which is not supported");
  }
  detail::fail(ErrorCode::invalid_dtype, verb, ": array has dtype ", nb::cast<const char*>(name),
               ", which is not supported");
}

comm::DeviceContext* device_context_for(Device device) {
  if (!device.is_cuda()) return nullptr;
  // Making a context may wait for Python functions that are queued on a stream.
  const GilReleased released;
  return &comm::DeviceContext::of(device);
}

}  // namespace

Device device_of(const MessageArray& array) {
  const int type = array.device_type();
  if (type == nb::device::cuda::value || type == nb::device::cuda_managed::value) {
    return Device::cuda(array.device_id());
  }
  detail::require(type == nb::device::cpu::value || type == nb::device::cuda_host::value,
                  "array is on a device that is neither the CPU nor CUDA");
  return Device::cpu();
}

comm::Message message_of(bool sending, const MessageArray& array, nb::handle dtype, int peer,
                         int tag) {
  const char* verb = sending ? "send" : "recv";
  const Device device = device_of(array);
  comm::Message message{sending,
                        static_cast<std::byte*>(const_cast<void*>(array.data())),
                        array.size(),
                        element_of(verb, array.dtype(), dtype),
                        peer,
                        tag,
                        device_context_for(device),
                        nullptr};
  if (message.count == 0) return message;
  const auto layout =
      comm::Strided::of(message.data, comm::elements[message.element].size,
                        static_cast<int>(array.ndim()), array.shape_ptr(), array.stride_ptr());
  detail::require(sending || !layout.repeats(),
                  "recv: array is broadcast, so several of its elements share memory");
  if (!layout.is_contiguous()) message.layout = std::make_shared<comm::Strided>(layout);
  return message;
}

}  // namespace transduct::python
