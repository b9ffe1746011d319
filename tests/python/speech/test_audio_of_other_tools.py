"""Files as phones, browsers, libsndfile and programs that write to a pipe leave them."""

import io
import struct
from types import SimpleNamespace

import av
import numpy as np
import pytest
import soundfile

from audio_files import write_media
from transduct.speech import read_samples
from transduct.speech._audio import open_recording
from transduct.speech._transcript import make_transcript

RATE = 8000
TONES = sum(0.2 * np.sin(2 * np.pi * x * np.arange(3 * RATE) / RATE) for x in (440, 931))


@pytest.mark.parametrize(
    ("kind", "subtype", "endian"),
    [
        *(("WAV", x, "BIG") for x in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")),
        *(("WAV", x, "FILE") for x in ("G721_32", "GSM610", "MS_ADPCM", "ULAW")),
        *((x, "PCM_16", "FILE") for x in ("NIST", "AIFF", "AU", "CAF", "W64", "VOC", "IRCAM")),
        ("NIST", "ULAW", "FILE"),
        ("NIST", "PCM_16", "BIG"),
    ],
)
def test_what_libsndfile_writes(tmp_path, kind, subtype, endian):
    soundfile.write(tmp_path / "a", TONES, RATE, subtype, endian, kind)
    samples = read_samples(tmp_path / "a", RATE)[: len(TONES)]
    assert np.corrcoef(samples, TONES)[0, 1] > 0.97


@pytest.mark.parametrize("kilobits", [16, 24, 32])
@pytest.mark.parametrize("endian", ["LITTLE", "BIG"])
def test_nms_adpcm_is_refused(tmp_path, kilobits, endian):
    soundfile.write(tmp_path / "a.wav", TONES, RATE, f"NMS_ADPCM_{kilobits}", endian)
    with pytest.raises(ValueError, match=r"a\.wav can't be read as audio: .* NMS ADPCM"):
        open_recording(tmp_path / "a.wav")


def test_amr_under_the_number_of_nms_adpcm_is_read(tmp_path):
    frames = b"".join(b"\x3c" + np.random.default_rng(x).bytes(31) for x in range(50))
    form = struct.pack("<4sIHHIIHH", b"fmt ", 16, 0x38, 1, RATE, 1600, 32, 0)
    body = b"WAVE" + form + b"data" + struct.pack("<I", len(frames)) + frames
    (tmp_path / "a.wav").write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    assert len(read_samples(tmp_path / "a.wav", RATE)) == RATE


def test_bare_samples_are_refused_since_their_rate_is_unknown(tmp_path):
    soundfile.write(tmp_path / "a.ul", TONES, RATE, "ULAW", format="RAW")
    with pytest.raises(ValueError, match="not in a known format"):
        open_recording(tmp_path / "a.ul")


@pytest.mark.parametrize(
    ("magic", "rate", "speech_bytes", "pause"),
    [(b"#!AMR\n", 8000, 12, b"\x44"), (b"#!AMR-WB\n", 16000, 17, b"\x4c")],
)
def test_the_pauses_of_amr_are_silence_and_not_damage(tmp_path, magic, rate, speech_bytes, pause):
    """Each frame lasts 20 ms. A pause has a frame that describes its noise, and then empty ones."""
    random = np.random.default_rng(0)
    speech = b"".join(b"\x04" + random.bytes(speech_bytes) for _ in range(50))
    silence = pause + bytes(5) + 49 * b"\x7c"
    (tmp_path / "a.amr").write_bytes(magic + silence + speech + silence + speech + silence)
    seconds = read_samples(tmp_path / "a.amr", rate).reshape(5, rate)
    assert seconds.any(1).tolist() == [False, True, False, True, False]


@pytest.mark.parametrize("box", [b"moof", b"mdat"])
def test_mp4_in_fragments_that_is_cut_short(tmp_path, box):
    options = {"movflags": "empty_moov", "frag_duration": "500000"}
    write_media(tmp_path / "a.mp4", "aac", RATE, TONES, options=options)
    assert open_recording(tmp_path / "a.mp4").damage == ()
    whole = (tmp_path / "a.mp4").read_bytes()
    (tmp_path / "a.mp4").write_bytes(whole[: whole.index(box, len(whole) // 2) + 6])
    [message] = open_recording(tmp_path / "a.mp4").damage
    assert "cut short" in message


@pytest.mark.parametrize("kind", ["wav", "au", "caf", "flac", "matroska", "asf", "avi"])
def test_what_ffmpeg_writes_to_a_pipe(tmp_path, kind):
    content = io.BytesIO()
    with av.open(SimpleNamespace(write=content.write), "w", kind) as file:
        codec = {"au": "pcm_s16be", "flac": "flac"}.get(kind, "pcm_s16le")
        stream = file.add_stream(codec, RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(TONES[None], "dbl", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    (tmp_path / "a").write_bytes(content.getvalue())
    np.testing.assert_allclose(read_samples(tmp_path / "a", RATE), TONES, atol=1e-4)


def test_aiff_that_sox_writes_to_a_pipe(tmp_path):
    soundfile.write(tmp_path / "a.aiff", TONES, RATE)
    content = bytearray((tmp_path / "a.aiff").read_bytes())
    struct.pack_into(">I", content, 4, 0x7F000050)
    struct.pack_into(">I", content, content.index(b"COMM") + 10, 0x3F800000)
    struct.pack_into(">I", content, content.index(b"SSND") + 4, 0x7F000008)
    (tmp_path / "a.aiff").write_bytes(content)
    np.testing.assert_allclose(read_samples(tmp_path / "a.aiff", RATE), TONES, atol=1e-4)


def test_many_holes_are_all_in_the_result_but_get_few_warnings(tmp_path):
    soundfile.write(tmp_path / "a.flac", np.tile(TONES, 20), RATE)
    content = bytearray((tmp_path / "a.flac").read_bytes())
    for place in np.linspace(0.1, 0.9, 20) * len(content):
        content[int(place)] ^= 0xFF
    (tmp_path / "a.flac").write_bytes(content)
    with pytest.warns(UserWarning, match="a.flac") as said:
        result = make_transcript(open_recording(tmp_path / "a.flac"), [])
    assert len(result.damage) == 20
    assert str(said[10].message).endswith("it is damaged in 10 more places")
