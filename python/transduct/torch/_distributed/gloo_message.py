"""Messages through Gloo, which are checked as those on one host are.

Gloo fills a longer buffer in part, reinterprets bytes, and ends the process if a buffer is too
short. So a receive gives Gloo no buffer for the data until it knows what was sent:

1. The sender sends an envelope under the user's tag, with the count and the dtype. Short data
   travels inside the envelope.
2. Longer data follows on another backend, under a tag that only this message has.
3. The receiver reads the envelope, and then takes the data or drops it.
"""

import itertools
import struct
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from transduct._arrays.torch_tensors import dtype_name
from transduct._torch_internals import source_rank_of

_HEADER = struct.Struct("<qqi44s")  # The count, the bytes, the tag of the data, and the dtype.
_MOST_ENCLOSED = 16 << 10  # Bytes.
_TAGS = 1 << 31


class GlooMessage:
    """A send or a receive that has been started."""

    peer: int | None  # A receive from any source learns it from the envelope.
    is_long = False  # Whether it is a receive whose sender will wait for its second step.

    def steps(self) -> Iterator[dist.Work]:
        """The Works of Gloo's to wait for, each before the next is asked for."""
        raise NotImplementedError

    def problem(self) -> str | None:
        """After the last step, why the message was refused."""
        return None


class GlooRoute:
    """Starts messages on two backends of Gloo's. Nothing else may use `for_envelopes`."""

    def __init__(self, for_envelopes: Any, for_data: Any) -> None:
        self.for_envelopes, self.for_data = for_envelopes, for_data
        # The data's tags start above those of Gloo's `monitored_barrier`, which counts from 0.
        self._numbers = itertools.count(_TAGS // 2)

    def start(self, sending: bool, tensor: torch.Tensor, peer: int | None, tag: int) -> GlooMessage:
        """Start a send or a receive of a dense tensor."""
        if not sending:
            # A write through `detach()` would make autograd refuse every view of the same buffer.
            return _Receive(self, tensor.data, peer, tag)
        data_tag = next(self._numbers) % (_TAGS // 2) + _TAGS // 2
        return _Send(self, tensor.detach().contiguous(), peer, tag, data_tag)


class _Send(GlooMessage):
    def __init__(
        self, route: GlooRoute, tensor: torch.Tensor, peer: int | None, tag: int, data_tag: int
    ) -> None:
        self.peer, size = peer, tensor.nbytes
        enclosed = size if size <= _MOST_ENCLOSED else 0
        envelope = bytearray(_HEADER.size + enclosed)
        _HEADER.pack_into(
            envelope, 0, tensor.numel(), size, data_tag, dtype_name(tensor.dtype).encode()
        )
        if enclosed:
            _enclosure(envelope, tensor).copy_(tensor)
        self._works = [route.for_envelopes.send([_bytes_of(envelope)], peer, tag)]
        if size > enclosed:
            self._works.append(route.for_data.send([tensor], peer, data_tag))

    def steps(self) -> Iterator[dist.Work]:
        return iter(self._works)


class _Receive(GlooMessage):
    def __init__(self, route: GlooRoute, tensor: torch.Tensor, peer: int | None, tag: int) -> None:
        self.peer, self.is_long = peer, tensor.nbytes > _MOST_ENCLOSED
        self._for_data, self._tensor, self._tag = route.for_data, tensor, tag
        self._envelope = bytearray(_HEADER.size + _MOST_ENCLOSED)
        self._problem: str | None = None
        room = [_bytes_of(self._envelope)]
        if peer is None:
            self._work = route.for_envelopes.recv_anysource(room, tag)
        else:
            self._work = route.for_envelopes.recv(room, peer, tag)

    def steps(self) -> Iterator[dist.Work]:
        yield self._work
        if self.peer is None:
            self.peer = source_rank_of(self._work)
        tensor, tag = self._tensor, self._tag
        count, size, data_tag, dtype = _HEADER.unpack_from(self._envelope)
        sent = f"{count} {dtype.rstrip(bytes(1)).decode()}"
        expected = f"{tensor.numel()} {dtype_name(tensor.dtype)}"
        if sent != expected:
            self._problem = (
                f"recv from rank {self.peer}: mismatch: {sent} with tag {tag} sent, but "
                f"{expected} with tag {tag} expected; the message is dropped"
            )
            packed = torch.empty(size, dtype=torch.uint8, device="cpu")
        elif not self.is_long:
            packed = _enclosure(self._envelope, tensor) if size else tensor
        else:
            packed = tensor if tensor.is_contiguous() else tensor.new_empty(tensor.shape)
        if size > _MOST_ENCLOSED:
            yield self._for_data.recv([packed], self.peer, data_tag)
        if sent == expected and packed is not tensor:
            with torch.inference_mode():  # The tensor may have been made in it, by another thread.
                tensor.copy_(packed)

    def problem(self) -> str | None:
        return self._problem


def _bytes_of(envelope: bytearray) -> torch.Tensor:
    return torch.frombuffer(envelope, dtype=torch.uint8)


def _enclosure(envelope: bytearray, like: torch.Tensor) -> torch.Tensor:
    """The data in an envelope, as a view with the dtype and the shape of `like`."""
    flat = torch.frombuffer(envelope, dtype=like.dtype, count=like.numel(), offset=_HEADER.size)
    return flat.view(like.shape)
