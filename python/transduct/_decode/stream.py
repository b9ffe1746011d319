"""Decoding an utterance whose frames come in pieces."""

from typing import Any

from transduct import _core
from transduct._decode.host_arrays import host_execution, host_view
from transduct._decode.hypothesis import Hypothesis

_PER_TOKEN = ("tokens", "frames", "durations", "confidences")


class DecoderStream:
    """One utterance, made by `Decoder.stream`. However it is cut, it gives what `decode` gives.

    It takes one call at a time. After an error or Ctrl-C it is still usable, and has taken either
    all of that piece or none of it: `frames` says which.
    """

    def __init__(self, native: _core.DecoderStream, decoder: object) -> None:
        self._native = native
        self._decoder = decoder  # It keeps a predictor's callback alive.
        self._execution = host_execution(None)
        # The final tokens are kept, so that each push converts only those that may have changed.
        self._final: dict[str, list[Any]] = {name: [] for name in _PER_TOKEN}

    @property
    def frames(self) -> int:
        """How many frames it has taken."""
        return self._native.frames

    def push(self, frames: Any) -> Hypothesis:
        """Decode the next frames, `[T, H]`, and return the best hypothesis so far."""
        self._execution = host_execution(frames)
        self._native.push(host_view(frames, "frames"), self._execution)
        known = self._final
        fields = self._native.partial(len(known["tokens"]))
        fields |= {name: known[name] + fields[name] for name in _PER_TOKEN}
        if fields["final"] > len(known["tokens"]):
            self._final = {name: fields[name][: fields["final"]] for name in _PER_TOKEN}
        return Hypothesis(**fields)

    def finish(self) -> list[Hypothesis]:
        """End the utterance, and return its hypotheses, best first."""
        return [Hypothesis(**fields) for fields in self._native.finish(self._execution)]
