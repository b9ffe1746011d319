"""Writes audio and video files of many containers, for the tests that read them."""

import av
import numpy as np

# A file's name, with its codec and its rate.
ENCODINGS = {
    "a.wav": ("pcm_s16le", 16000),
    "adpcm.wav": ("adpcm_ima_wav", 16000),
    "a.w64": ("pcm_s24le", 16000),
    "a.aiff": ("pcm_s16be", 16000),
    "a.au": ("pcm_s16be", 16000),
    "a.caf": ("pcm_s16le", 16000),
    "a.flac": ("flac", 22050),
    "a.wv": ("wavpack", 16000),
    "a.mp3": ("libmp3lame", 44100),
    "a.mp2": ("mp2", 32000),
    "a.aac": ("aac", 44100),
    "a.ac3": ("ac3", 48000),
    "a.opus": ("libopus", 48000),
    "flac.oga": ("flac", 16000),
    "a.m4a": ("aac", 44100),
    "alac.m4a": ("alac", 16000),
    "a.mp4": ("aac", 48000),
    "a.mov": ("pcm_s16le", 16000),
    "a.webm": ("libopus", 48000),
    "a.mkv": ("aac", 44100),
    "a.ts": ("aac", 48000),
    "a.mpg": ("mp2", 44100),
    "a.avi": ("libmp3lame", 44100),
    "a.flv": ("aac", 44100),
}


def write_media(path, codec, rate, *tracks, video_seconds=0, options=None, default_track=None):
    """Each track is its samples, `[N]` or `[channels, N]`, or a list of (second, samples)."""
    with av.open(str(path), "w", options=options) as file:
        tracks = [x if isinstance(x, list) else [(0, x)] for x in tracks]
        layouts = [f"{len(np.atleast_2d(x[0][1]))}c" for x in tracks]
        streams = [file.add_stream(codec, rate, layout=x) for x in layouts]
        if default_track is not None:
            streams[default_track].disposition = av.stream.Disposition.default.value
        packets = _video_packets(file, video_seconds) if video_seconds else []
        for stream, layout, pieces in zip(streams, layouts, tracks, strict=True):
            for second, samples in pieces:
                planes = np.atleast_2d(samples).astype(np.float32)
                for first in range(0, planes.shape[1], 1024):
                    part = planes[:, first : first + 1024].copy()
                    frame = av.AudioFrame.from_ndarray(part, "fltp", layout)
                    frame.sample_rate, frame.pts = rate, round(second * rate) + first
                    packets += stream.encode(frame)
            packets += stream.encode(None)
        file.mux(sorted(packets, key=lambda x: (x.dts or 0) * x.time_base))


def _video_packets(file, seconds):
    codec = "libvpx" if file.format.name == "webm" else "mpeg4"
    stream = file.add_stream(codec, 5, width=32, height=32)
    packets = []
    for index in range(5 * seconds):
        frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), index % 256, np.uint8))
        frame.pts = index
        packets += stream.encode(frame)
    return packets + stream.encode(None)
