"""Decoding an utterance whose frames come in pieces."""

from typing import Any

from transduct import _core
from transduct._decode.host_arrays import host_execution, host_view
from transduct._decode.hypothesis import Hypothesis
from transduct._decode.snapshot import Snapshot

_PER_TOKEN = ("tokens", "frames", "durations", "confidences")


class DecoderStream:
    """One utterance, made by `Decoder.stream`. However it is cut, it gives what `decode` gives.

    It takes one call at a time. After an error or Ctrl-C it is still usable, and has taken either
    all of that piece or none of it: `frames` says which.
    """

    def __init__(self, native: _core.DecoderStream, decoder: object) -> None:
        self._native = native
        self._decoder = decoder  # The reference keeps a predictor's callback alive.
        self._execution = host_execution(None)  # `finish` uses the threads of the latest push.
        # All partial results share the final tokens, so a push handles only those that are new.
        self._final: dict[str, list[Any]] = {name: [] for name in _PER_TOKEN}
        self._known = 0  # Each of those lists has at least this many items.

    @property
    def frames(self) -> int:
        """How many frames it has taken."""
        return self._native.frames

    def push(self, frames: Any) -> Hypothesis:
        """Decode the next frames, `[T, H]`, and return the best hypothesis so far.

        Its fields read like lists but can't be changed. A slice, or `list(...)`, is a plain list.
        """
        self._execution = host_execution(frames)
        self._native.push(host_view(frames, "frames"), self._execution)
        known = self._known
        fields = self._native.partial(known)  # The lists leave out the first `known` tokens.
        final = fields["final"]  # Counted from the start of the utterance.
        for name, shared in self._final.items():
            # Unlike `extend`, this can be repeated after Ctrl-C has cut the loop short.
            shared[known:final] = fields[name][: final - known]
            fields[name] = Snapshot(shared, final, fields[name][final - known :])
        self._known = final
        return Hypothesis(**fields)

    def finish(self) -> list[Hypothesis]:
        """End the utterance, and return its hypotheses, best first."""
        return [Hypothesis(**fields) for fields in self._native.finish(self._execution)]
