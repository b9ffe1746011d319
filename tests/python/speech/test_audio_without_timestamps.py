"""Damage in containers whose times come from counting frames: AVI, and MP3 or the like in WAV."""

import re
import struct

import numpy as np
import pytest
from damaged_files import noise, with_hole, write_without_timestamps

from audio_files import write_media
from known_sound import (
    ID3V2,
    RATE,
    SECONDS,
    place_of,
    sound,
)
from transduct.speech._audio import read_samples


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        *(("a.wav", "libmp3lame", rate) for rate in (8000, 44100)),
        *(("a.wav", codec, 48000) for codec in ("mp2", "ac3")),
        ("a.w64", "libmp3lame", 48000),
        ("a.loas", "aac", 48000),
        *(("a.avi", codec, 48000) for codec in ("libmp3lame", "ac3", "aac", "pcm_s16le")),
    ],
)
@pytest.mark.parametrize("filler", [bytes, noise])
def test_a_hole_where_no_timestamps_are_stored(tmp_path, read, name, codec, rate, filler):
    whole = write_without_timestamps(tmp_path / name, codec, rate)
    healthy, damage = read(name, whole)
    assert damage == ()
    samples, damage = read(name, with_hole(whole, filler))
    error = SECONDS / 20 if name == "a.loas" else 0.005  # Its rate varies, and it has no count.
    for second in (0.5, 5.72):
        assert place_of(second, samples) == pytest.approx(place_of(second, healthy), abs=error)
    start, end = map(float, re.findall(r"\d+\.\d+", damage[-1]))
    assert end - start > 0.4 and damage[-1].endswith("are estimates")
    assert np.abs(samples[round((end - 0.3) * RATE) : round((end - 0.02) * RATE)]).max() < 1e-3


def test_a_seek_to_a_place_that_no_file_has_is_no_error(tmp_path, read):
    """FFmpeg takes what follows a Wave64 file for chunks, and tries to step over them."""
    whole = write_without_timestamps(tmp_path / "a.w64", "libmp3lame")
    healthy, _ = read("a.w64", whole)
    samples, damage = read("a.w64", whole + b"TAG" + b"U" * 125)
    assert np.array_equal(samples, healthy) and damage == ()


@pytest.mark.parametrize("name", ["a.wav", "a.avi"])
@pytest.mark.parametrize("filler", [bytes, noise])
def test_a_hole_at_the_end_where_no_timestamps_are_stored(tmp_path, read, name, filler):
    whole = write_without_timestamps(tmp_path / name, "libmp3lame")
    assert read(name, whole + ID3V2)[1] == ()
    samples, damage = read(name, with_hole(whole, filler, share=0.9)[: len(whole)])
    assert "is missing" in damage[-1] and len(samples) < 5.6 * RATE


@pytest.mark.filterwarnings("error")
def test_an_avi_file_whose_index_is_of_no_use(tmp_path, read):
    write_media(tmp_path / "a.avi", "mp2", 48000, sound(48000), video_seconds=SECONDS)
    whole = (tmp_path / "a.avi").read_bytes()
    on_time = pytest.approx(place_of(5.6, read("a.avi", whole)[0]), abs=0.005)
    first, middle = whole.index(b"movi") + 4, len(whole) // 2
    for content, holes in [
        (whole[:first] + bytes(30000) + whole[first + 30000 :], 1),
        (whole[:middle] + whole[middle + 30001 :], 1),
        (whole[:-999] + noise(999), 0),
    ]:
        samples, damage = read("a.avi", content)
        assert (place_of(5.6, samples), len(damage)) == (on_time, holes)


def test_frames_that_are_lost_inside_the_chunks_of_an_avi_file(tmp_path, read):
    """At a constant bit rate, many writers, though not FFmpeg, count time in bytes."""
    content = bytearray(write_without_timestamps(tmp_path / "a.avi", "mp2", states_length=False))
    header = content.index(b"auds")
    form = content.index(b"strf", header) + 8
    content[header + 20 : header + 28] = struct.pack("<I", 1) + content[form + 8 : form + 12]
    content[header + 44 : header + 48], content[form + 12 : form + 14] = b"\1\0\0\0", b"\1\0"
    healthy, damage = read("a.avi", content)
    assert damage == ()
    for found in [*re.finditer(rb"\d\dwb(..)\0\0", bytes(content), re.S)][100:110]:
        size = int.from_bytes(found[1], "little")
        content[found.end() : found.end() + size] = bytes(size)
    samples, [message] = read("a.avi", content)
    assert "is damaged" in message and len(samples) == len(healthy)


@pytest.mark.parametrize("seed", range(3))
def test_noise_in_the_index_of_an_avi_file_loses_no_audio(tmp_path, read, seed):
    write_media(tmp_path / "a.avi", "mp2", 48000, sound(48000, 24), video_seconds=24)
    whole = (tmp_path / "a.avi").read_bytes()
    healthy, _ = read("a.avi", whole)
    garbled = whole[:-9000] + np.random.default_rng(seed).bytes(4000) + whole[-5000:]
    samples, damage = read("a.avi", garbled)
    assert np.array_equal(samples, healthy) and damage == ()
    np.testing.assert_allclose(
        read_samples(tmp_path / "a.avi", RATE, 22, 1)[200:-200],
        healthy[22 * RATE :][200 : RATE - 200],
        atol=1e-3,
    )


@pytest.mark.parametrize("padding", [0, 3])
def test_an_avi_chunk_with_the_wrong_padding_is_no_hole(tmp_path, read, padding):
    whole = write_without_timestamps(tmp_path / "a.avi", "aac", states_length=False)
    chunks = re.finditer(rb"\d\dwb(....)", whole[len(whole) // 2 :], re.S)
    odd = next(x for x in chunks if x[1][0] % 2)
    end = len(whole) // 2 + odd.end() + int.from_bytes(odd[1], "little")
    samples, damage = read("a.avi", whole[:end] + bytes(padding) + whole[end + 1 :])
    assert (len(samples), damage) == (len(read("a.avi", whole)[0]), ())


def chunk(name, content):
    return name + struct.pack("<I", len(content)) + content


@pytest.mark.parametrize("has_index", [True, False])
def test_an_avi_file_with_the_chunks_of_editors_is_whole(tmp_path, read, has_index):
    bare = write_without_timestamps(tmp_path / "a.avi", "mp2")
    whole = (tmp_path / "a.avi").read_bytes() if has_index else bare
    healthy, _ = read("a.avi", whole)
    unpadded = chunk(b"LIST", b"INFO" + chunk(b"INAM", b"title") + chunk(b"IART", b"someone"))
    for content in (
        whole.replace(b"JUNK", b"_PMX"),
        chunk(b"RIFF", whole[8:] + chunk(b"_PMX", b"<x:xmpmeta/>")),
        chunk(b"RIFF", whole[8:] + chunk(b"LIST", b"Tdat" + chunk(b"tc_O", bytes(18)))),
        chunk(b"RIFF", whole[8:] + unpadded),
        chunk(b"RIFF", whole[8:] + bytes(500 * has_index)),
    ):
        samples, damage = read("a.avi", content)
        assert (len(samples), damage) == (len(healthy), ())


@pytest.mark.parametrize("codec", ["eac3", "mp2"])
def test_the_frames_of_an_avi_file_follow_one_another(tmp_path, read, codec):
    """FFmpeg gives E-AC-3 timestamps that are 192 frames apart."""
    write_media(tmp_path / "a.avi", codec, 48000, sound(48000, 24), video_seconds=24)
    whole = (tmp_path / "a.avi").read_bytes()
    stretch = read_samples(tmp_path / "a.avi", RATE, 22, 1)
    samples, damage = read("a.avi", whole)
    assert (len(samples) / RATE, damage) == (pytest.approx(24, abs=0.05), ())
    np.testing.assert_allclose(stretch[200:-200], samples[22 * RATE :][200 : RATE - 200], atol=1e-3)
    joined, damage = read("a.avi", 2 * whole)
    assert (len(joined), damage) == (2 * len(samples), ())
    holed, damage = read("a.avi", with_hole(whole, share=0.1))
    assert len(damage) == 1
    for second in (0.5, 5.6):
        assert place_of(second, holed) == pytest.approx(place_of(second, samples), abs=0.005)


def test_zeros_after_all_the_frames_that_a_wav_file_counts_are_padding(tmp_path, read):
    whole = write_without_timestamps(tmp_path / "a.wav", "libmp3lame")
    head, _, data = whole[8:].partition(b"data")
    assert read("a.wav", chunk(b"RIFF", head + chunk(b"data", data[4:] + bytes(5000))))[1] == ()


@pytest.mark.parametrize("name", ["a.w64", "a.avi"])
def test_a_cut_that_only_the_framing_shows(tmp_path, read, name):
    whole = write_without_timestamps(tmp_path / name, "libmp3lame", states_length=False)
    [message] = read(name, whole[: len(whole) // 2 + 50])[1]
    assert "cut short or damaged: whatever followed" in message


@pytest.mark.parametrize("states_length", [True, False])
def test_two_holes_in_an_avi_file_without_an_index(tmp_path, read, states_length):
    whole = write_without_timestamps(tmp_path / "a.avi", "mp2", states_length=states_length)
    healthy, damage = read("a.avi", whole)
    assert damage == ()
    samples, damage = read("a.avi", with_hole(with_hole(whole, share=0.3), noise, share=0.7))
    for second in (3, 5.6):
        assert place_of(second, samples) == pytest.approx(place_of(second, healthy), abs=0.06)
    assert len(damage) == 2


@pytest.mark.parametrize("name", ["a.wav", "a.avi"])
def test_a_stretch_after_a_hole_is_not_found_by_counting_frames(tmp_path, read, name):
    whole = write_without_timestamps(tmp_path / name, "mp2", seconds=30)
    samples, _ = read(name, with_hole(whole))
    stretch = read_samples(tmp_path / name, RATE, 25, 1)
    np.testing.assert_allclose(stretch[200:-200], samples[25 * RATE :][200 : RATE - 200], atol=1e-3)
