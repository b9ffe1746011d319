"""The subclasses of `dist.Work`, PyTorch's handle of a pending call, that our groups return."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from transduct import _core
from transduct._torch_internals import HasSourceRank, timeout_of

# Gloo may see that a peer has left a moment before the matcher does. So `name_departures` asks the
# matcher up to three times, after pauses of these lengths in seconds.
_DEPARTURE_PAUSES = (0.0, 0.01, 0.1)


def current_stream(device: torch.device) -> _core.Stream:
    """PyTorch's current stream on a CUDA device."""
    stream = torch.cuda.current_stream(device)
    return _core.Stream.wrap(stream.cuda_stream, device.index, stream)


def refuse(method: str) -> NoReturn:
    """Raise the error of a method that the backend lacks."""
    raise NotImplementedError(f"the transduct backend does not support {method}")


class MessageWork(HasSourceRank, dist.Work):
    """What the handles of our sends and receives have in common."""

    def get_future(self) -> NoReturn:
        """Refused, as by Gloo."""
        refuse("get_future of a send or a receive")

    def get_future_result(self) -> NoReturn:
        """Refused, as by Gloo."""
        refuse("get_future_result of a send or a receive")

    def result(self) -> NoReturn:
        """Refused, as by Gloo."""
        refuse("result of a send or a receive")


class Finished(MessageWork):
    """The Work of a transfer with `peer` that has succeeded within its call.

    Making a Work is slow, so a group keeps one of these for each peer.
    """

    def __init__(self, peer: int) -> None:
        super().__init__()
        self._peer = peer

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Return at once."""
        return True

    def is_completed(self) -> bool:
        """Always True."""
        return True

    def source_rank(self) -> int:
        """The sender's rank in the group, once the receive has ended."""
        return self._peer


class _Pending(MessageWork):
    """A send or a receive that goes on whether or not anybody waits for it."""

    _operation: _core.Operation

    def is_completed(self) -> bool:
        """Whether the transfer has ended, in success or failure."""
        return self._operation.done()

    def is_success(self) -> bool:
        """Whether the transfer has not failed so far."""
        return self._operation.failure() is None

    def exception(self) -> RuntimeError | None:
        """The transfer's failure, if it has failed."""
        message = self._operation.failure()
        return None if message is None else RuntimeError(message)

    def source_rank(self) -> int:
        """The sender's rank in the group, once the receive has ended."""
        return self._operation.peer()

    def _time_out(self, timeout: timedelta | None) -> NoReturn:
        raise RuntimeError(f"{self._operation.describe()}: wait timed out after {timeout}")


class HostWork(_Pending):
    """The Work of a CPU tensor's transfer by a matcher. `options` hold the group's timeout."""

    def __init__(self, matcher: _core.Matcher, operation: _core.Operation, options: Any) -> None:
        super().__init__()
        self._matcher, self._operation, self._options = matcher, operation, options

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Block until the transfer ends.

        If `timeout` passes, the wait raises and the transfer stays pending. Without `timeout`, the
        group's timeout applies, and the transfer fails when that passes. All transfers with the
        peer then fail too, unless this one is a receive that has no message yet.
        """
        limit = timeout or timeout_of(self._options)
        if not self._matcher.wait(self._operation, limit.total_seconds(), not timeout):
            self._time_out(timeout)
        return True


class DeviceWork(_Pending):
    """The Work of a CUDA tensor's transfer on one host."""

    def __init__(self, engine: _core.Engine, operation: _core.Operation, gpu: torch.device) -> None:
        super().__init__()
        self._engine, self._operation, self._gpu = engine, operation, gpu

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Make the current stream wait for the transfer. With a timeout, block instead."""
        if not timeout:
            self.block_current_stream()
        elif not self._engine.wait(self._operation, timeout.total_seconds()):
            self._time_out(timeout)
        return True

    def block_current_stream(self) -> None:
        """Make the current stream wait for the transfer."""
        self._engine.wait_on(self._operation, current_stream(self._gpu))

    synchronize = block_current_stream


class Reduced(dist.Work):
    """The Work of an `all_reduce` that has ended within its call."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Return at once."""
        return True

    def is_completed(self) -> bool:
        """Always True."""
        return True

    def result(self) -> list[torch.Tensor]:
        """The tensors that were given."""
        return self._tensors

    def get_future(self) -> Any:
        """A future that has the result already."""
        future: Any = torch.futures.Future()
        future.set_result(self._tensors)
        return future


class Joined(MessageWork):
    """One Work for all the calls of a coalescing block, such as a `batch_isend_irecv`."""

    def __init__(self, works: list[dist.Work]) -> None:
        super().__init__()
        self.works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for each call in turn."""
        return all([work.wait(timeout or timedelta()) for work in self.works])

    def is_completed(self) -> bool:
        """Whether all the calls have ended."""
        # The list makes sure that every Work is asked, since asking a StridedWork unpacks its data.
        return all([work.is_completed() for work in self.works])

    def is_success(self) -> bool:
        """Whether no call has failed so far."""
        return all(work.is_success() for work in self.works)

    def exception(self) -> Any:
        """The first failure, if there is one."""
        return next((work.exception() for work in self.works if not work.is_success()), None)

    def block_current_stream(self) -> None:
        """Make the current stream wait for all the calls."""
        self.wait()

    synchronize = block_current_stream


class InnerWork(dist.Work):
    """A Work of Gloo or NCCL, whose errors also name the ranks that are known to have left."""

    def __init__(self, work: dist.Work, matcher: _core.Matcher) -> None:
        super().__init__()
        self._work, self._matcher = work, matcher

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait as the inner backend does."""
        with naming_departures(self._matcher):
            return self._work.wait(timeout or timedelta())

    def get_future(self) -> Any:
        """The inner backend's future, on which DistributedDataParallel waits."""
        future = self._work.get_future()
        if torch.cuda.is_initialized():  # NCCL's future completes at once, and carries no error.
            return future
        return future.then(partial(_value_of, self._matcher))


class StridedWork(InnerWork):
    """The Work of NCCL's receive for a strided `tensor`.

    NCCL fills the contiguous `packed`. The first method that sees the end copies it to `tensor`.
    """

    def __init__(
        self, work: dist.Work, matcher: _core.Matcher, tensor: torch.Tensor, packed: torch.Tensor
    ) -> None:
        super().__init__(work, matcher)
        self._tensor = tensor
        self._packed: torch.Tensor | None = packed

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait as the inner backend does, and unpack."""
        done = super().wait(timeout)
        packed, self._packed = self._packed, None
        if packed is not None:
            self._tensor.data.copy_(packed)
        return done

    def is_completed(self) -> bool:
        """Whether the receive has ended. The current stream's later work then sees the data."""
        completed = self._work.is_completed()
        if completed:
            with suppress(RuntimeError):  # A failure is for `wait` to raise.
                self.wait()
        return completed

    def block_current_stream(self) -> None:
        """Make the current stream wait for the receive, which is all that NCCL's `wait` does."""
        self.wait()

    synchronize = block_current_stream

    def get_future(self) -> Any:
        """A future of the tensor. The current stream waits for the transfer."""
        self.wait()
        devices = [self._tensor.device] if self._tensor.is_cuda else []
        future: Any = torch.futures.Future(devices=list(devices))
        future.set_result([self._tensor])
        return future


def _value_of(matcher: _core.Matcher, future: Any) -> Any:
    with naming_departures(matcher):
        return future.value()


@contextmanager
def naming_departures(matcher: _core.Matcher) -> Iterator[None]:
    """Add the ranks that have left to any RuntimeError that the `with` block raises."""
    try:
        yield
    except RuntimeError as error:
        name_departures(error, matcher)
        raise


def name_departures(error: RuntimeError, matcher: _core.Matcher) -> None:
    """Add the ranks that have left to an error of Gloo's, which knows only their addresses."""
    for pause in _DEPARTURE_PAUSES:
        time.sleep(pause)
        if departures := matcher.departures():
            error.args = (f"{'; '.join(departures)}: {error}",)
            return


def _passed_on(name: str) -> Any:
    """Make a method or a property for InnerWork that forwards `name` to the inner Work."""

    def method(self: InnerWork, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self._work, name)(*arguments, **keywords)

    if isinstance(getattr(dist.Work, name), property):
        return property(lambda self: getattr(self._work, name))
    return method


# InnerWork passes every other method on to the inner Work, including any that a later PyTorch adds.
# `unbox` is left out because it is a static method.
for _name in vars(dist.Work).keys() - vars(InnerWork) - {"unbox"}:
    if not _name.endswith("_"):
        setattr(InnerWork, _name, _passed_on(_name))
