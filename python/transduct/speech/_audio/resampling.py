"""Changes the rate of one channel, block by block, with FFmpeg's resampler."""

from collections.abc import Iterable, Iterator

import av
import numpy as np

from transduct.speech._audio.buffers import Samples

# A longer filter than FFmpeg's default, so that the top of the band is kept and nothing aliases.
_FILTER = {"filter_size": "96", "cutoff": "0.96"}
_TAIL_SAMPLES = 4096  # This much silence pushes the last samples out of the filter.


def resample(blocks: Iterable[Samples], own_rate: int, rate: int) -> Iterator[Samples]:
    """Yields the blocks at `rate`, with no delay, and then silence that the caller cuts off."""
    resampler = av.AudioResampler("flt", "mono", rate, options=_FILTER, threads=1)

    def convert(block: Samples) -> Iterator[Samples]:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(block[None]), "flt", "mono")
        frame.sample_rate = own_rate
        for converted in resampler.resample(frame):
            yield np.asarray(converted.to_ndarray()[0], np.float32)

    for block in blocks:
        yield from convert(block)
    yield from convert(np.zeros(_TAIL_SAMPLES * max(own_rate // rate, 1), np.float32))
