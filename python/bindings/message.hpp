#pragma once

#include <nanobind/ndarray.h>

#include "comm/channel/transfer.hpp"
#include "module.hpp"

namespace transduct::python {

/// A DLPack array. It keeps the memory alive, and its destructor needs the GIL.
using MessageArray = nb::ndarray<nb::ro>;

/// Describes an array of any strides as a message. A `dtype` other than None is the true dtype of
/// an array that was viewed as integers because NumPy can't export it, such as bfloat16.
detail::comm::Message message_of(bool sending, const MessageArray& array, nb::handle dtype,
                                 int peer, int tag);

Device device_of(const MessageArray& array);

}  // namespace transduct::python
