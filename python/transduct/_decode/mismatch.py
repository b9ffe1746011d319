"""Tells from an alignment's confidences that the transcript is another recording's."""

import math
import warnings
from collections.abc import Sequence

_LOW_CONFIDENCE = 0.1
# With Parakeet, about 5 % of a right transcript's tokens are that low, and 60 % of a wrong one's.
_MOST_LOW_SHARE = 1 / 3
# The product of the low confidences must be below this too, so that a short transcript does not
# warn for one word that is spelt otherwise than the model would spell it.
_UNLIKELY_WORD = math.exp(-15)


def warn_of_mismatch(confidences: Sequence[float]) -> None:
    """Warn if many tokens are unlikely. The warning points at the caller of `Decoder.align`."""
    low = [confidence for confidence in confidences if confidence < _LOW_CONFIDENCE]
    if len(low) > _MOST_LOW_SHARE * len(confidences) and math.prod(low) < _UNLIKELY_WORD:
        warnings.warn(
            f"much of the transcript does not seem to match the recording: {len(low)} of its "
            f"{len(confidences)} tokens have a confidence below {_LOW_CONFIDENCE}",
            stacklevel=3,
        )
