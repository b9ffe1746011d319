"""Files that are cut short or have holes, and whole files that could be taken for damaged."""

import re
import struct

import av
import numpy as np
import pytest
import soundfile
from damaged_files import noise, with_hole, write_without_timestamps

from audio_files import write_media
from known_sound import (
    ID3V1,
    ID3V2,
    NAMES,
    PICTURE,
    RATE,
    SECONDS,
    content_of,
    near,
    place_of,
    sound,
)
from transduct.speech._audio import read_samples

# Overwritten samples are samples like any other.
UNCHECKED = ("a.wav", "adpcm.wav", "a.w64", "a.aiff", "a.au", "a.caf", "a.mov", "a.rf64", "a.nist")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("share", [0.73, 0.93])
def test_a_file_that_is_cut_short(read, name, share):
    samples, damage = read(name, content_of(name)[: round(share * len(content_of(name))) | 1])
    assert place_of(0.5, samples) == near(0.5, name)
    [message] = damage
    assert "cut short" in message
    assert float(re.search(r"[\d.]+", message)[0]) == pytest.approx(len(samples) / RATE, abs=0.01)


@pytest.mark.parametrize("name", [x for x in NAMES if x not in (*UNCHECKED, "a.wv")])
@pytest.mark.parametrize("filler", [bytes, noise])
def test_a_hole_keeps_the_times_after_it(read, name, filler):
    samples, damage = read(name, with_hole(content_of(name), filler))
    # Bare AAC has no timestamps and no count, so the hole's length is estimated from its bytes.
    later = pytest.approx(5.6, abs=SECONDS / 20) if name == "a.aac" else near(5.6, name)
    assert (place_of(0.5, samples), place_of(5.6, samples)) == (near(0.5, name), later)
    assert damage
    assert all("is damaged and can't be read" in message for message in damage)


@pytest.mark.parametrize("name", ["a.wav", "a.mp3"])
@pytest.mark.parametrize("share", [0.1, 0.3, 0.5])
@pytest.mark.parametrize("filler", [bytes, noise])
def test_false_headers_do_not_make_a_hole_longer(tmp_path, read, name, share, filler):
    """At 8 kbit/s, FFmpeg takes many bytes for headers before it finds a real frame again."""
    whole = write_without_timestamps(tmp_path / name, "libmp3lame", 8000, seconds=40)
    healthy, _ = read(name, whole)
    samples, damage = read(name, with_hole(whole, filler, share))
    start, *_, end = map(float, re.findall(r"\d+\.\d+", " ".join(damage)))
    assert len(samples) == len(healthy) and 3.9 < end - start < 4.3
    # A frame may keep its data in the frames before it, so the first few after a hole are wrong.
    for intact in slice(round((start - 0.2) * RATE)), slice(round((end + 0.6) * RATE), None):
        np.testing.assert_allclose(samples[intact], healthy[intact], atol=1e-3)


def frames_of(path):
    """The first byte and the size of each frame."""
    with av.open(str(path)) as file:
        return [(x.pos, x.size) for x in file.demux() if x.size]


@pytest.mark.parametrize("name", ["a.mp3", "bare.mp3"])
@pytest.mark.parametrize("left", [1, 23, 24])
def test_lost_bytes_that_leave_only_the_end_of_an_mp3_frame(tmp_path, read, name, left):
    whole = content_of(name)
    healthy, _ = read(name, whole)
    starts = [start for start, _ in frames_of(tmp_path / name)]
    samples, [message] = read(name, whole[: starts[80]] + whole[starts[120] - left :])
    assert "is damaged" in message
    if name == "a.mp3":  # Only a count of the frames tells how many are lost.
        assert place_of(5.6, samples) == place_of(5.6, healthy)


@pytest.mark.parametrize("size", [1, 33])
def test_a_few_bytes_among_mp3_frames_keep_the_times(read, size):
    """A capture of a radio stream has its titles at fixed distances."""
    whole = content_of("bare.mp3")
    healthy, _ = read("a.mp3", whole)
    pieces = whole[:16000], whole[16000:32000], whole[32000:]
    samples, _ = read("a.mp3", bytes(size).join(pieces))
    assert place_of(5.6, samples) == place_of(5.6, healthy)


def test_a_tag_between_mp3_frames_costs_no_frame(tmp_path, read):
    whole = content_of("bare.mp3")
    healthy, _ = read("a.mp3", whole)
    first, _ = frames_of(tmp_path / "a.mp3")[0]
    samples, damage = read("a.mp3", whole + ID3V1 + whole[first:])
    assert (len(samples), damage) == (pytest.approx(2 * len(healthy), abs=1), ())


def test_erased_bytes_before_the_first_mp3_frame_are_not_taken_for_a_header(tmp_path, read):
    """Erased flash memory has every bit set, as have many bytes in a frame of silence."""
    paused = sound(8000, 40) * (np.arange(40 * 8000) // 8000 % 2)
    write_media(tmp_path / "a.wav", "libmp3lame", 8000, paused)
    whole = bytearray((tmp_path / "a.wav").read_bytes())
    frames = frames_of(tmp_path / "a.wav")
    for first, stop in (frames[0][0], frames[50][0]), (frames[300][0], frames[350][0]):
        whole[first:stop] = b"\xff" * (stop - first)
    _, damage = read("a.wav", whole)
    times = [float(x) for x in re.findall(r"\d+\.\d+", " ".join(damage[1:]))]
    assert times == pytest.approx([21.6, 25.2], abs=0.2)


def test_asf_with_video_that_is_cut_short_or_joined(tmp_path, read):
    write_media(tmp_path / "a.asf", "libmp3lame", 48000, sound(48000), video_seconds=SECONDS)
    whole = (tmp_path / "a.asf").read_bytes()
    healthy, _ = read("a.asf", whole)
    samples, damage = read("a.asf", 2 * whole)
    assert (len(samples), damage) == (2 * len(healthy), ())
    for share in (0.2, 0.5, 0.8, 0.95):
        [message] = read("a.asf", whole[: round(share * len(whole))])[1]
        assert "cut short" in message
    assert read("a.asf", whole[:-20])[1] == ()  # Only the index is cut.


@pytest.mark.parametrize(
    ("name", "codec"), [("a.asf", "libmp3lame"), ("a.nut", "mp2"), ("a.avi", "pcm_s16le")]
)
def test_a_hole_that_no_decoder_fails_on(tmp_path, read, name, codec):
    write_media(tmp_path / name, codec, 48000, sound(48000, 12))
    whole = (tmp_path / name).read_bytes()
    healthy, damage = read(name, whole)
    assert damage == ()
    samples, [message] = read(name, with_hole(whole))
    assert "is damaged" in message and len(samples) == pytest.approx(len(healthy), abs=RATE / 100)


@pytest.mark.parametrize("filler", [bytes, noise])
@pytest.mark.parametrize("after", [b"", b"joined"])
def test_a_hole_at_which_ffmpeg_stops_reading(tmp_path, read, filler, after):
    write_media(tmp_path / "a.voc", "pcm_s16le", RATE, sound())
    whole = (tmp_path / "a.voc").read_bytes()
    for ending in (b"", bytes(9000), ID3V1, ID3V2, whole):
        assert read("a.voc", whole + ending)[1] == ()
    samples, [message] = read("a.voc", with_hole(whole, filler) + (after and whole))
    assert place_of(0.5, samples) == 0.5
    assert message.endswith(f"whatever followed {len(samples) / RATE:.2f} s is missing")


def test_noise_that_decodes_at_another_rate_does_not_lengthen_its_hole(read):
    whole = content_of("a.mp2")
    size = whole.index(whole[:3], 100)
    slower = b"\xff\xf5\x18\xc0".ljust(72, b"\0")  # A frame of 72 ms, at 16 kHz.
    hole = slower + noise(20 * size - len(slower))
    samples, damage = read("a.mp2", whole[: 60 * size] + hole + whole[80 * size :])
    assert damage and place_of(5.6, samples) == pytest.approx(5.6, abs=0.1)


@pytest.mark.parametrize("name", ["a.mp3", "variable.mp3", "a.flac", "a.ogg", "a.opus", "a.webm"])
def test_bytes_that_were_lost_in_the_middle(read, name):
    whole = content_of(name)
    samples, damage = read(name, whole[: len(whole) * 2 // 5] + whole[len(whole) // 2 :])
    assert (place_of(5.6, samples), len(damage)) == (near(5.6, name), 1)


def test_lost_bytes_are_reported_even_if_what_follows_them_parses(read):
    whole = content_of("a.webm")
    clusters = [found.start() for found in re.finditer(b"\x1f\x43\xb6\x75", whole)]
    samples, [message] = read("a.webm", whole[: clusters[4]] + whole[clusters[6] :])
    assert place_of(5.6, samples) == near(5.6, "a.webm") and "is damaged" in message


@pytest.mark.parametrize("size", [0, 1000, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF, 2 * 6 * RATE + 44])
def test_a_wav_file_whose_header_has_the_wrong_size(read, size):
    whole = bytearray(content_of("a.wav"))
    struct.pack_into("<I", whole, 4, min(size + 36, 0xFFFFFFFF))
    struct.pack_into("<I", whole, whole.index(b"data") + 4, size)
    samples, damage = read("a.wav", whole)
    assert damage == ()
    np.testing.assert_allclose(samples, sound(), atol=1e-4)


def test_mp3_files_that_begin_oddly(read):
    whole = content_of("variable.mp3")
    with_no_count = whole[whole.index(whole[:2], 100) :]
    for content in (bytes(500) + whole, with_no_count, with_no_count[1001:]):
        samples, damage = read("a.mp3", content)
        assert damage == ()
        assert len(samples) / RATE - place_of(5, samples) == pytest.approx(1, abs=0.06)
    samples, damage = read("a.mp3", whole[:400] + bytes(4000) + whole[4400:])
    assert (place_of(5, samples), len(damage)) == (pytest.approx(5, abs=0.03), 1)


@pytest.mark.parametrize("count", [0, 1000])
def test_a_flac_file_whose_header_has_the_wrong_length(read, count):
    whole = bytearray(content_of("a.flac"))
    struct.pack_into(">I", whole, 22, count)
    samples, damage = read("a.flac", whole)
    assert (len(samples), damage) == (SECONDS * RATE, ())
    assert "cut short" in read("a.flac", whole[:-9999])[1][0]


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
def test_a_tag_at_the_end_is_neither_audio_nor_damage(read, name, tag):
    samples, damage = read(name, content_of(name) + tag)
    assert damage == ()
    assert len(samples) == pytest.approx(len(read(name, content_of(name))[0]), abs=0.03 * RATE)


def test_only_a_stretch_with_damage_in_it_is_refused(tmp_path):
    (tmp_path / "a.flac").write_bytes(content_of("a.flac")[: len(content_of("a.flac")) // 2])
    assert len(read_samples(tmp_path / "a.flac", RATE, 1, 1)) == RATE
    with pytest.raises(ValueError, match=r"a\.flac: it is cut short"):
        read_samples(tmp_path / "a.flac", RATE, 1, 4)


def test_random_bytes_among_floats_cost_only_their_own_place(tmp_path, read):
    floats = sound().astype(np.float32)
    floats[RATE : 2 * RATE] = np.frombuffer(np.random.default_rng(0).bytes(4 * RATE), np.float32)
    soundfile.write(tmp_path / "a.wav", floats, RATE, "FLOAT")
    samples, [message] = read("a.wav", (tmp_path / "a.wav").read_bytes())
    assert "NaN or infinite, at 1.0" in message
    gain = samples[-1] / floats[-1]
    assert gain > 0.1
    np.testing.assert_allclose(samples[2 * RATE :], gain * floats[2 * RATE :], atol=1e-6)
