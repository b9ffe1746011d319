"""Reading audio: containers, damage, joined files, stretches, levels and samples in memory."""

import functools
import io
import os
import pickle
import re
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
from scipy.signal import correlate

from audio_files import ENCODINGS, write_media
from transduct.speech._audio import open_recording, read_samples

RATE, SECONDS = 16000, 6
# These have no field for the encoder's delay, which is at most this long.
UNTRIMMED, DELAY = ("a.mp2", "a.aac", "a.ac3", "a.ts", "a.mpg", "a.avi", "a.flv", "bare.mp3"), 0.03
FROM_SOUNDFILE = ("a.ogg", "variable.mp3", "a.rf64", "a.nist")
OPTIONS = {
    "bare.mp3": {"write_xing": "0"},
    "live.webm": {"live": "1"},
    "a.webm": {"cluster_time_limit": "500"},
    "a.mkv": {"cluster_time_limit": "500"},
    **{name: {"movflags": "faststart"} for name in ("a.m4a", "alac.m4a", "a.mp4", "a.mov")},
}
NAMES = [*ENCODINGS, *FROM_SOUNDFILE, "bare.mp3", "live.webm"]
# Overwritten samples are samples like any other.
UNCHECKED = ("a.wav", "adpcm.wav", "a.w64", "a.aiff", "a.au", "a.caf", "a.mov", "a.rf64", "a.nist")


@functools.cache
def sound(rate=RATE, seconds=SECONDS):
    """Tones whose sum never repeats, so that each moment can be found again."""
    times = np.arange(round(rate * seconds)) / rate
    hertz = np.random.default_rng(0).uniform(200, 3000, 24)
    return sum(0.02 * np.sin(2 * np.pi * x * times + x) for x in hertz)


def write(path, seconds=SECONDS):
    if path.name in FROM_SOUNDFILE:
        soundfile.write(path, sound(22050, seconds), 22050)
    else:
        codec, rate = ENCODINGS.get(path.name) or ENCODINGS[f"a{path.suffix}"]
        write_media(path, codec, rate, sound(rate, seconds), options=OPTIONS.get(path.name))
    return path


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    return {name: write(folder / name).read_bytes() for name in NAMES}


@pytest.fixture
def read(tmp_path, capfd):
    def run(name, content):
        (tmp_path / name).write_bytes(content)
        recording = open_recording(tmp_path / name)
        samples = np.concatenate([*recording.blocks(RATE)])
        assert len(samples) == round(recording.duration * RATE)
        assert capfd.readouterr() == ("", "")
        return samples, recording.damage

    return run


def place_of(second, samples):
    """Where in `samples` the quarter of a second lies that begins at `second` of the sound."""
    wanted = sound()[round(second * RATE) :][: RATE // 4]
    scores = correlate(samples, wanted, "valid") / (wanted @ wanted)
    assert scores.max() > 0.7
    return scores.argmax() / RATE


def near(second, name):
    return pytest.approx(second, abs=DELAY if name in UNTRIMMED else 0.002)


@pytest.mark.parametrize("name", NAMES)
def test_a_healthy_file_is_whole_and_on_time(read, contents, name):
    samples, damage = read(name, contents[name])
    assert damage == ()
    assert (place_of(0.5, samples), place_of(5.7, samples)) == (near(0.5, name), near(5.7, name))
    assert len(samples) / RATE == pytest.approx(SECONDS, abs=0.13)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("share", [0.73, 0.93])
def test_a_file_that_is_cut_short(read, contents, name, share):
    samples, damage = read(name, contents[name][: round(share * len(contents[name])) | 1])
    assert place_of(0.5, samples) == near(0.5, name)
    [message] = damage
    assert "cut short" in message
    assert float(re.search(r"[\d.]+", message)[0]) == pytest.approx(len(samples) / RATE, abs=0.01)


@pytest.mark.parametrize("name", [x for x in NAMES if x not in (*UNCHECKED, "a.wv")])
@pytest.mark.parametrize("filler", [bytes, np.random.default_rng(0).bytes], ids=["zeros", "noise"])
def test_a_hole_keeps_the_times_after_it(read, contents, name, filler):
    whole = contents[name]
    first, size = len(whole) * 2 // 5, len(whole) // 10
    samples, damage = read(name, whole[:first] + filler(size) + whole[first + size :])
    # Bare AAC has no timestamps and no count, so the hole's length is estimated from its bytes.
    later = pytest.approx(5.6, abs=SECONDS / 20) if name == "a.aac" else near(5.6, name)
    assert (place_of(0.5, samples), place_of(5.6, samples)) == (near(0.5, name), later)
    assert damage
    assert all("is damaged and can't be read" in message for message in damage)


@pytest.mark.parametrize("name", ["a.mp3", "variable.mp3", "a.flac", "a.ogg", "a.opus", "a.webm"])
def test_bytes_that_were_lost_in_the_middle(read, contents, name):
    whole = contents[name]
    samples, damage = read(name, whole[: len(whole) * 2 // 5] + whole[len(whole) // 2 :])
    assert (place_of(5.6, samples), len(damage)) == (near(5.6, name), 1)


def test_lost_bytes_are_reported_even_if_what_follows_them_parses(read, contents):
    whole = contents["a.webm"]
    clusters = [found.start() for found in re.finditer(b"\x1f\x43\xb6\x75", whole)]
    samples, [message] = read("a.webm", whole[: clusters[4]] + whole[clusters[6] :])
    assert place_of(5.6, samples) == near(5.6, "a.webm") and "is damaged" in message


@pytest.mark.parametrize("size", [0, 1000, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF, 2 * 6 * RATE + 44])
def test_a_wav_file_whose_header_has_the_wrong_size(read, contents, size):
    whole = bytearray(contents["a.wav"])
    struct.pack_into("<I", whole, 4, min(size + 36, 0xFFFFFFFF))
    struct.pack_into("<I", whole, whole.index(b"data") + 4, size)
    samples, damage = read("a.wav", whole)
    assert damage == ()
    np.testing.assert_allclose(samples, sound(), atol=1e-4)


def test_mp3_files_that_begin_oddly(read, contents):
    whole = contents["variable.mp3"]
    with_no_count = whole[whole.index(whole[:2], 100) :]
    for content in (bytes(500) + whole, with_no_count, with_no_count[1001:]):
        samples, damage = read("a.mp3", content)
        assert damage == ()
        assert len(samples) / RATE - place_of(5, samples) == pytest.approx(1, abs=0.06)
    samples, damage = read("a.mp3", whole[:400] + bytes(4000) + whole[4400:])
    assert (place_of(5, samples), len(damage)) == (pytest.approx(5, abs=0.03), 1)


@pytest.mark.parametrize("count", [0, 1000])
def test_a_flac_file_whose_header_has_the_wrong_length(read, contents, count):
    whole = bytearray(contents["a.flac"])
    struct.pack_into(">I", whole, 22, count)
    samples, damage = read("a.flac", whole)
    assert (len(samples), damage) == (SECONDS * RATE, ())
    assert "cut short" in read("a.flac", whole[:-9999])[1][0]


PICTURE = np.random.default_rng(0).bytes(2**14)
ID3V1, ID3V2 = b"TAG" + b"caf\xe9".ljust(125, b"\0"), b"ID3\3\0\0\0\1\0\0" + PICTURE
APE = b"APETAGEX" + struct.pack("<4I8x", 2000, len(PICTURE) + 32, 1, 0xA0000000)


@pytest.mark.parametrize(
    ("name", "tag"),
    [
        *((name, ID3V1) for name in ("a.mp3", "bare.mp3", "a.aac", "a.flac", "a.ogg", "a.wav")),
        *((name, ID3V2) for name in ("a.mp3", "bare.mp3", "a.aac", "a.wav")),
        *((name, APE + PICTURE + APE + ID3V1) for name in ("a.mp3", "bare.mp3", "a.wv")),
        *((name, bytes(3000)) for name in ("a.mp3", "bare.mp3", "a.flac", "a.opus", "a.m4a")),
        ("a.wav", b"LIST" + struct.pack("<I", len(PICTURE)) + PICTURE),
    ],
    ids=lambda x: x if isinstance(x, str) else repr(x[:4]),
)
def test_a_tag_at_the_end_is_neither_audio_nor_damage(read, contents, name, tag):
    samples, damage = read(name, contents[name] + tag)
    assert damage == ()
    assert len(samples) == pytest.approx(len(read(name, contents[name])[0]), abs=0.03 * RATE)


@pytest.mark.parametrize(
    ("first", "between", "second"),
    [
        *((name, b"", name) for name in ("a.mp3", "a.ogg", "a.opus", "a.flac", "a.wav", "a.m4a")),
        ("variable.mp3", ID3V1 + ID3V2, "a.mp3"),
        ("a.ogg", b"", "a.opus"),
    ],
    ids=lambda x: x if isinstance(x, str) else len(x),
)
def test_joined_files(read, contents, first, between, second):
    samples, damage = read(first, contents[first] + between + contents[second])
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


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.webm", "a.ts"])
def test_audio_that_starts_after_the_video_and_pauses(tmp_path, name):
    codec, rate = ENCODINGS[name]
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
def test_a_files_content_opens_nothing_else(tmp_path, monkeypatch, contents, kind):
    monkeypatch.chdir(tmp_path)
    Path("other.aac").write_bytes(contents["a.aac"])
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


def test_a_name_that_looks_like_a_protocol_is_a_file(tmp_path, monkeypatch, contents):
    monkeypatch.chdir(tmp_path)
    Path("concat:a%d.wav").write_bytes(contents["a.wav"])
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


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.ogg"])
def test_a_stretch_of_joined_files(tmp_path, contents, name):
    (tmp_path / name).write_bytes(5 * contents[name])
    assert place_of(2, read_samples(tmp_path / name, RATE, 25, 2)) == near(1, name)


def test_only_a_stretch_with_damage_in_it_is_refused(tmp_path, contents):
    (tmp_path / "a.flac").write_bytes(contents["a.flac"][: len(contents["a.flac"]) // 2])
    assert len(read_samples(tmp_path / "a.flac", RATE, 1, 1)) == RATE
    with pytest.raises(ValueError, match=r"a\.flac: it is cut short"):
        read_samples(tmp_path / "a.flac", RATE, 1, 4)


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


def test_random_bytes_among_floats_cost_only_their_own_place(tmp_path, read):
    floats = sound().astype(np.float32)
    floats[RATE : 2 * RATE] = np.frombuffer(np.random.default_rng(0).bytes(4 * RATE), np.float32)
    soundfile.write(tmp_path / "a.wav", floats, RATE, "FLOAT")
    samples, [message] = read("a.wav", (tmp_path / "a.wav").read_bytes())
    assert "NaN or infinite, at 1.0" in message
    gain = samples[-1] / floats[-1]
    assert gain > 0.1
    np.testing.assert_allclose(samples[2 * RATE :], gain * floats[2 * RATE :], atol=1e-6)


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
