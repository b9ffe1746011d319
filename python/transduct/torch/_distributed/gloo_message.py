"""CPU messages through Gloo, for a group whose matchers do not reach other hosts.

Gloo fills a longer buffer in part, reinterprets bytes, and ends the process if a buffer is too
short. So a receive gives Gloo no buffer for the data until it knows what was sent:

1. The sender sends an envelope under the user's tag, with the count and the dtype. Short data
   travels inside the envelope.
2. Longer data follows on another backend, under a tag that only this message has.
3. The receiver reads the envelope, and then takes the data or drops it.
"""

import ctypes
import itertools
import struct
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from transduct._arrays.torch_tensors import dtype_name
from transduct._torch_internals import source_rank_of

_HEADER = struct.Struct("<qqi44s")  # The count, the bytes, the tag of the data, and the dtype.
_MOST_ENCLOSED = 256 << 10  # Bytes.
_MOST_SPARE_ENVELOPES = 16
_TAGS = 1 << 31


class _Envelope:
    """A header and room for `room` bytes of data, with the view of them that Gloo takes."""

    def __init__(self, room: int) -> None:
        # The memory is not cleared, so a receive takes only the pages that its message fills.
        self.memory = np.empty(_HEADER.size + room, np.uint8).data
        self.tensors = [torch.frombuffer(self.memory, dtype=torch.uint8)]
        self._data_address = self.tensors[0].data_ptr() + _HEADER.size

    def enclose(self, tensor: torch.Tensor) -> None:
        """Copy a tensor that fits the room, and is not empty, into the envelope."""
        # A tensor that only wraps others has no memory of its own, and gives the address 0.
        if tensor.is_contiguous() and (address := tensor.data_ptr()):
            ctypes.memmove(self._data_address, address, tensor.nbytes)  # Quicker than `copy_`.
        else:
            self._view_like(tensor).copy_(tensor.detach())

    def extract(self, tensor: torch.Tensor) -> None:
        """Copy the envelope's data into a tensor that fits the room, and is not empty."""
        if tensor.is_contiguous() and (address := tensor.data_ptr()):
            ctypes.memmove(address, self._data_address, tensor.nbytes)
        else:
            _fill(tensor, self._view_like(tensor))

    def _view_like(self, tensor: torch.Tensor) -> torch.Tensor:
        count = tensor.numel()
        flat = torch.frombuffer(self.memory, dtype=tensor.dtype, count=count, offset=_HEADER.size)
        return flat.view(tensor.shape)


class GlooMessage:
    """A send or a receive that has been started."""

    peer: int | None  # A receive from any source learns it from the envelope.
    # True for a receive whose data will not fit in the envelope. Its sender can't finish until a
    # thread takes the receive's steps.
    is_long = False

    def steps(self) -> Iterator[dist.Work]:
        """Yield Gloo's Works. The caller must wait for each before it asks for the next."""
        raise NotImplementedError

    def problem(self) -> str | None:
        """Say why the message was refused, if it was. Call this after the last step."""
        return None


class GlooRoute:
    """Starts messages on two Gloo backends. Nothing else may use `for_envelopes`."""

    def __init__(self, for_envelopes: Any, for_data: Any) -> None:
        self.for_envelopes, self.for_data = for_envelopes, for_data
        # The data's tags start above those of Gloo's `monitored_barrier`, which counts from 0.
        self._numbers = itertools.count(_TAGS // 2)
        # The envelopes of finished receives, for the next ones: making a tensor is slow.
        self.spare_envelopes: deque[_Envelope] = deque(maxlen=_MOST_SPARE_ENVELOPES)

    def start(self, sending: bool, tensor: torch.Tensor, peer: int | None, tag: int) -> GlooMessage:
        """Start a send or a receive of a dense tensor."""
        if not sending:
            # A write through `detach()` would raise the version that all views of the buffer
            # share, and autograd would then refuse them. `data` has a version of its own.
            return _Receive(self, tensor.data, peer, tag)
        data_tag = next(self._numbers) % (_TAGS // 2) + _TAGS // 2
        return _Send(self, tensor, peer, tag, data_tag)


class _Send(GlooMessage):
    def __init__(
        self, route: GlooRoute, tensor: torch.Tensor, peer: int | None, tag: int, data_tag: int
    ) -> None:
        self.peer, size = peer, tensor.nbytes
        enclosed = size if size <= _MOST_ENCLOSED else 0
        envelope = _Envelope(enclosed)
        _HEADER.pack_into(
            envelope.memory, 0, tensor.numel(), size, data_tag, dtype_name(tensor.dtype).encode()
        )
        if enclosed:
            envelope.enclose(tensor)
        self._works = [route.for_envelopes.send(envelope.tensors, peer, tag)]
        if size > enclosed:
            self._works.append(route.for_data.send([tensor.detach().contiguous()], peer, data_tag))

    def steps(self) -> Iterator[dist.Work]:
        return iter(self._works)


class _Receive(GlooMessage):
    def __init__(self, route: GlooRoute, tensor: torch.Tensor, peer: int | None, tag: int) -> None:
        self.peer, self.is_long = peer, tensor.nbytes > _MOST_ENCLOSED
        self._route, self._tensor, self._tag = route, tensor, tag
        try:
            self._envelope = route.spare_envelopes.pop()
        except IndexError:
            self._envelope = _Envelope(_MOST_ENCLOSED)
        self._problem: str | None = None
        room = self._envelope.tensors
        if peer is None:
            self._work = route.for_envelopes.recv_anysource(room, tag)
        else:
            self._work = route.for_envelopes.recv(room, peer, tag)

    def steps(self) -> Iterator[dist.Work]:
        yield self._work
        if self.peer is None:
            self.peer = source_rank_of(self._work)
        tensor, tag = self._tensor, self._tag
        count, size, data_tag, padded_name = _HEADER.unpack_from(self._envelope.memory)
        sent_dtype, dtype = padded_name.rstrip(b"\0").decode(), dtype_name(tensor.dtype)
        matches = count == tensor.numel() and sent_dtype == dtype
        if not matches:
            self._problem = (
                f"recv from rank {self.peer}: mismatch: {count} {sent_dtype} with tag {tag} sent, "
                f"but {tensor.numel()} {dtype} with tag {tag} expected; the message is dropped"
            )
        elif count and not self.is_long:
            self._envelope.extract(tensor)
        self._route.spare_envelopes.append(self._envelope)
        if size <= _MOST_ENCLOSED:
            return
        if not matches:
            packed = torch.empty(size, dtype=torch.uint8, device="cpu")
        else:
            packed = tensor if tensor.is_contiguous() else tensor.new_empty(tensor.shape)
        yield self._route.for_data.recv([packed], self.peer, data_tag)
        if matches and packed is not tensor:
            _fill(tensor, packed)

    def problem(self) -> str | None:
        return self._problem


def _fill(tensor: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode():  # The tensor may have been made in that mode, by another thread.
        tensor.copy_(source)
