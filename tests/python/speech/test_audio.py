"""Reading audio: containers, joined files, stretches, levels and samples in memory."""

import io
import os
import pickle
import socket
import struct
import tracemalloc
from pathlib import Path
from unittest import mock

import av
import numpy as np
import pytest
import soundfile
import torch

from audio_files import ENCODINGS, write_media
from known_sound import ID3V1, ID3V2, NAMES, RATE, SECONDS, content_of, near, place_of, sound, write
from transduct.speech._audio import open_recording, read_samples


@pytest.mark.parametrize("name", NAMES)
def test_a_healthy_file_is_whole_and_on_time(read, name):
    samples, damage = read(name, content_of(name))
    assert damage == ()
    assert (place_of(0.5, samples), place_of(5.7, samples)) == (near(0.5, name), near(5.7, name))
    assert len(samples) / RATE == pytest.approx(SECONDS, abs=0.13)


@pytest.mark.parametrize(
    ("first", "between", "second"),
    [
        *((name, b"", name) for name in ("a.mp3", "a.ogg", "a.opus", "a.flac", "a.wav", "a.m4a")),
        ("variable.mp3", ID3V1 + ID3V2, "a.mp3"),
        ("a.ogg", b"", "a.opus"),
    ],
    ids=lambda x: x if isinstance(x, str) else len(x),
)
def test_joined_files(read, first, between, second):
    samples, damage = read(first, content_of(first) + between + content_of(second))
    assert damage == ()
    halves = np.split(samples, [SECONDS * RATE])
    assert [place_of(5.7, half) for half in halves] == 2 * [near(5.7, first)]


@pytest.mark.parametrize("suffix", ["mp3", "ogg"])
def test_short_joined_files_that_differ_in_rate_and_channels(tmp_path, read, suffix):
    parts = []
    for rate, channels in [(8000, [1]), (44100, [1, 1]), (16000, [1, 1]), (48000, [1])]:
        soundfile.write(tmp_path / f"part.{suffix}", np.outer(sound(rate, 1), channels), rate)
        parts.append((tmp_path / f"part.{suffix}").read_bytes())
    samples, damage = read(f"a.{suffix}", b"".join(parts))
    assert damage == ()
    # FFmpeg does not trim the end of a Vorbis stream that has only one page.
    on_time = pytest.approx(0.5, abs=0.002 if suffix == "mp3" else 0.04)
    assert [place_of(0.5, samples[x * RATE :][:RATE]) for x in range(4)] == 4 * [on_time]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "a.ts", "a.asf"])
def test_audio_that_starts_after_the_video_and_pauses(tmp_path, name):
    codec, rate = ENCODINGS.get(name, ("aac", 48000))
    early, late = np.split(sound(rate), [1024 * 120])
    pieces = [(1, early), (3 + len(early) / rate, late)]
    write_media(tmp_path / name, codec, rate, pieces, video_seconds=12)
    samples = read_samples(tmp_path / name, RATE)
    assert [place_of(0.5, samples), place_of(5, samples)] == [near(1.5, name), near(8, name)]


def test_the_default_track_is_read_and_the_others_are_named(tmp_path):
    write_media(tmp_path / "a.mkv", "flac", RATE, 0 * sound(), sound(), default_track=1)
    assert place_of(1, read_samples(tmp_path / "a.mkv", RATE)) == 1
    [note] = open_recording(tmp_path / "a.mkv").notes
    assert note == "it has 2 audio tracks, and only track 2 is read"


def test_files_with_no_audio_to_read(tmp_path):
    write_media(tmp_path / "mute.mp4", "aac", RATE, video_seconds=1)
    with pytest.raises(ValueError, match=r"mute\.mp4 has no audio track"):
        open_recording(tmp_path / "mute.mp4")
    write_media(tmp_path / "cut.m4a", "aac", RATE, sound())
    os.truncate(tmp_path / "cut.m4a", 9000)
    with pytest.raises(ValueError, match=r"cut\.m4a can't be read as audio: its index is missing"):
        open_recording(tmp_path / "cut.m4a")


def test_a_format_that_only_its_suffix_shows(tmp_path):
    soundfile.write(tmp_path / "a.gsm", np.zeros(80000), 8000, "GSM610", format="RAW")
    recording = open_recording(tmp_path / "a.gsm")
    assert (recording.duration, recording.damage) == (pytest.approx(10), ())


REFERENCES = {
    "concat": "ffconcat version 1.0\nfile {}\n",
    "m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{}\n#EXT-X-ENDLIST\n",
    "m3u": "{}\n",
    "mpd": '<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><Period><AdaptationSet>'
    '<Representation mimeType="audio/mp4"><BaseURL>{}</BaseURL></Representation>'
    "</AdaptationSet></Period></MPD>",
}


@pytest.mark.parametrize("kind", REFERENCES)
def test_a_files_content_opens_nothing_else(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    Path("other.aac").write_bytes(content_of("a.aac"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/other.aac"
        for target in ("other.aac", address):
            for name in (f"list.{kind}", "list.mp3"):
                Path(name).write_text(REFERENCES[kind].format(target))
                with pytest.raises(ValueError, match="can't be read as audio"):
                    open_recording(name)
                if target != address and name in ("list.concat", "list.m3u8"):
                    with av.open(name) as unguarded:  # FFmpeg by itself does follow these.
                        assert next(unguarded.decode()).samples
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_name_that_looks_like_a_protocol_is_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("concat:a%d.wav").write_bytes(content_of("a.wav"))
    assert open_recording("concat:a%d.wav").length == SECONDS * RATE


def test_a_movie_whose_data_is_in_another_file(tmp_path, monkeypatch):
    """Its data reference becomes an alias of a copy, and its own samples become zeros."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    write_media("in/other.mov", "pcm_s16le", RATE, sound())
    movie = bytearray(Path("in/other.mov").read_bytes())
    first = movie.index(b"mdat") + 4
    movie[first : first + 2 * SECONDS * RATE] = bytes(2 * SECONDS * RATE)
    alias = bytes(10) + b"\1v".ljust(28, b"\0") + bytes(12) + b"\x09other.mov".ljust(80, b"\0")
    alias += struct.pack(">2h16x2h", 1, 1, 2, 12) + b"v:other.mov\0" + struct.pack(">2h", -1, 0)
    entry = movie.rindex(b"dref") + 12
    movie[entry : entry + 12] = struct.pack(">I4s4x", 12 + len(alias), b"alis") + alias
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        place = movie.rindex(box) - 4
        struct.pack_into(">I", movie, place, struct.unpack_from(">I", movie, place)[0] + len(alias))
    Path("in/a.mov").write_bytes(movie)
    with av.open("in/a.mov", container_options={"enable_drefs": "1"}) as unguarded:
        assert next(unguarded.decode()).to_ndarray().any()
    with pytest.raises(ValueError, match=r"a\.mov has no samples"):
        open_recording("in/a.mov")


@pytest.mark.parametrize(
    "name", ["a.wav", "a.flac", "a.mp3", "variable.mp3", "a.ogg", "a.opus", "a.m4a", "a.webm"]
)
def test_a_stretch_is_found_by_seeking_and_is_exact(tmp_path, name):
    path = write(tmp_path / name, seconds=30)
    rate = open_recording(path).rate
    whole = read_samples(path, rate)
    for offset, duration in [(25.1234, 1.5), (28.5, None), (0.77, 1)]:
        with mock.patch("av.AudioFifo", wraps=av.AudioFifo) as pieces:
            stretch = read_samples(path, rate, offset, duration)
        first, stop = round(offset * rate), duration and round((offset + duration) * rate)
        assert pieces.call_count <= 6
        # AAC fills some bands with noise, which differs from run to run.
        np.testing.assert_allclose(stretch, whole[first:stop], atol=0.01 if "m4a" in name else 1e-4)
    with pytest.raises(ValueError, match="has no samples from 31 s on"):
        read_samples(path, rate, 31)


def test_an_error_after_a_seek_does_not_repeat_the_stretch(tmp_path):
    path = write(tmp_path / "a.wav", seconds=30)
    rate = open_recording(path).rate
    end = "transduct.speech._audio.timed_part.TimedPart._check_end"
    failing = mock.patch(end, side_effect=[OSError("the disk is gone"), None])
    with failing, pytest.raises(OSError, match="the disk is gone"):
        read_samples(path, rate, 25)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.ogg"])
def test_a_stretch_of_joined_files(tmp_path, name):
    (tmp_path / name).write_bytes(5 * content_of(name))
    assert place_of(2, read_samples(tmp_path / name, RATE, 25, 2)) == near(1, name)


@pytest.mark.parametrize("own_rate", [8000, 11025, 44100, 96000])
def test_resampling_keeps_the_sound_and_removes_what_would_alias(own_rate):
    high = 0.3 * np.sin(2 * np.pi * 9000 * np.arange(2 * own_rate) / own_rate) * (own_rate > 20000)
    blocks = open_recording(sound(own_rate, 2) + high, own_rate).blocks(RATE)
    inner = slice(200, -200)
    np.testing.assert_allclose(np.concatenate([*blocks])[inner], sound(RATE, 2)[inner], atol=1e-4)


@pytest.mark.parametrize("scale", [1e-8, 0.1, 30000])
@pytest.mark.parametrize("count", [1, 300])
def test_outliers_change_neither_the_level_nor_the_phase(tmp_path, scale, count):
    channels = np.outer(scale * sound(), [1, -1])
    soundfile.write(tmp_path / "clean.wav", channels, RATE, "FLOAT")
    channels[1000 : 1000 + count, 0] = 5000 * scale
    soundfile.write(tmp_path / "a.wav", channels, RATE, "FLOAT")
    samples, clean = (read_samples(tmp_path / name, RATE) for name in ("a.wav", "clean.wav"))
    assert np.abs(samples).max() == pytest.approx(np.abs(clean).max(), rel=1e-3)
    np.testing.assert_allclose(np.abs(samples[2000:]), np.abs(clean[2000:]), rtol=1e-3)


@pytest.mark.parametrize("count", [3, 8, 24])
def test_many_channels(tmp_path, count):
    soundfile.write(tmp_path / "a.ogg", np.outer(sound(RATE, 1), np.ones(count)), RATE)
    assert place_of(0.5, read_samples(tmp_path / "a.ogg", RATE)) == 0.5


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.tolist(),
        lambda x: x.astype(">f4")[::-1].copy()[::-1],
        lambda x: (x * 2**15).astype(np.int16),
        lambda x: (x * 2**15).astype(np.int16).tolist(),
        lambda x: (x * 2**31).astype(np.int32),
        lambda x: (x * 128 + 128.5).astype(np.uint8),
        lambda x: np.stack([x, -x]),
        lambda x: np.stack([x, x], 1),
        lambda x: torch.tensor(x, requires_grad=True)[None, None],
        lambda x: torch.tensor(x).bfloat16(),
    ],
)
def test_samples_in_memory(convert):
    given = convert(sound(RATE, 1))
    before = pickle.dumps(np.array(given)) if isinstance(given, np.ndarray) else None
    samples = np.concatenate([*open_recording(given, np.float64(RATE)).blocks(RATE)])
    np.testing.assert_allclose(samples, sound(RATE, 1), atol=0.005)
    assert before is None or before == pickle.dumps(np.array(given))


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (np.zeros(9), None, "need their sampling_rate"),
        (np.zeros(9), 16, "whole number of hertz"),
        (np.zeros(9), "16000", "whole number of hertz"),
        ([], RATE, "no samples"),
        (np.zeros((2, 2, 9)), RATE, "must have the shape"),
        (np.zeros((80, 300)), RATE, "at most 64 channels"),
        (np.append(np.zeros(RATE), np.nan), RATE, "NaN or infinite, at 1.000 s"),
        (["a.wav", "b.wav"], RATE, "must be a path, or samples"),
        (None, RATE, "must be a path, or samples"),
        (io.BytesIO(b"RIFF"), RATE, "must be a path, or samples"),
    ],
)
def test_what_is_not_audio(samples, rate, message):
    with pytest.raises((ValueError, TypeError), match=message):
        open_recording(samples, rate)


def test_a_long_file_is_never_held_and_may_not_change(tmp_path):
    samples = np.random.default_rng(0).integers(-9999, 9999, (600 * 8000, 2), np.int16)
    soundfile.write(tmp_path / "long.wav", samples, 8000)
    tracemalloc.start()
    try:
        recording = open_recording(tmp_path / "long.wav")
        read = sum(block.nbytes for block in recording.blocks(RATE))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < read / 3
    soundfile.write(tmp_path / "long.wav", samples[:9], 8000)
    with pytest.raises(ValueError, match="changed while it was being read"):
        next(recording.blocks(RATE))
