"""`Recognizer` on the tone model: nothing is lost, nothing is invented, and files share batches.

The detector finds no voice in tones, so the tests that need voice say where it is.
"""

import gc
import itertools
import shutil
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

from tiny_transducers import KINDS, noises, save_transducer
from tone_parakeet import RATE, SYMBOLS, save_tone_model, speak, tone_model
from transduct.speech import Recognizer, _voice

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FRAME = 1280
PHRASES = [6, "ab", "bc", "éa1", 6, "c1", "bé", "ca", 6, "a'b", "1é", 6]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tones")
    save_tone_model(path)
    return path


@pytest.fixture
def recognizer(folder):
    return Recognizer(folder)


@pytest.fixture
def set_voice(monkeypatch):
    def set_spans(spans):
        middles = (np.arange(10_000) + 0.5) * _voice.STEP_SAMPLES / _voice.RATE
        steps = np.any([(start <= middles) & (middles < end) for start, end in spans], axis=0)
        monkeypatch.setattr(_voice.VoiceDetector, "finish", lambda _: steps)

    return set_spans


def spy_on_encoder(recognizer, change=lambda samples, frames: None):
    """The lengths of the utterances of each call. `change` may edit an utterance's frames."""
    calls, encode = [], recognizer._model.encode

    def changed(utterances):
        calls.append([len(x) for x in utterances])
        encoded = encode(utterances)
        for samples, frames in zip(utterances, encoded, strict=True):
            change(samples, frames)
        return encoded

    recognizer._model.encode = changed
    return calls


def timed(transcript):
    return [(word.text, word.start, word.end) for word in transcript.words]


@pytest.mark.parametrize("beam", [1, 4])
@pytest.mark.parametrize("deaf", [slice(22, 30), slice(24, 35), slice(None)])
def test_speech_that_the_encoder_passes_over_is_encoded_again(folder, set_voice, beam, deaf):
    samples, words = speak([12, "ab", "c1", 5, "bé", "c'a", "1b", 5, "é1", "bc", 6])
    set_voice([(0.8, 1.45), (1.6, 2.7), (2.85, 3.5)])
    recognizer = Recognizer(folder, beam=beam)
    spy_on_encoder(
        recognizer, lambda x, frames: frames[deaf].fill(0) if len(x) > 3 * RATE else None
    )
    result = recognizer.transcribe(samples, RATE)
    assert (timed(result), result.missed) == (words, [])


def test_speech_that_is_heard_is_encoded_once(recognizer, set_voice):
    samples, words = speak(12 * PHRASES)
    set_voice([word[1:] for word in words])
    calls = spy_on_encoder(recognizer)
    assert timed(recognizer.transcribe(samples, RATE)) == words
    assert len(calls) == 1
    assert sum(calls[0]) <= len(samples)


def test_voice_that_never_gets_words_is_reported(recognizer, set_voice):
    samples, words = speak([6, "ab", "c1", 34, "bé", 6])
    set_voice([(1.6, 2.8)])
    with pytest.warns(UserWarning, match="no words, from 1.6 to 2.8 s"):
        result = recognizer.transcribe(samples, RATE)
    assert (timed(result), result.missed) == (words, [(1.6, 2.8)])


def test_a_doubtful_word_is_dropped_only_where_there_is_no_voice(folder, tmp_path, set_voice):
    """This model can't tell the words a and b apart, and is sure of the others."""
    unsure = shutil.copytree(folder, tmp_path / "unsure")
    model = tone_model()
    head, a, b = model.joint.head, SYMBOLS.index("▁a"), SYMBOLS.index("▁b")
    head.weight.data[a] = head.weight.data[b]
    head.bias.data[a] += 0.1
    model.save_pretrained(unsure)
    samples, words = speak([8, "b", 12, "c1", 12, "b", 8])
    set_voice([words[0][1:]])
    assert timed(Recognizer(unsure).transcribe(samples, RATE)) == [("a", *words[0][1:]), words[1]]


@pytest.mark.parametrize("padding", [(8000, 0), (0, 8000), (8000, 12345)])
def test_zeros_round_a_recording_do_not_reach_the_encoder(recognizer, set_voice, padding):
    samples, words = speak([3, "ab", "c1", "bé", 4, "a'c", 3])
    shift = padding[0] / RATE
    set_voice([(start + shift, end + shift) for _, start, end in words])
    calls = spy_on_encoder(recognizer)
    result = recognizer.transcribe(np.pad(samples, padding), RATE)
    assert calls == [[len(samples)]]
    assert timed(result) == [(x, round(a + shift, 3), round(b + shift, 3)) for x, a, b in words]


def test_text_without_spaces_is_written_once(recognizer):
    text = "a" + "".join(np.random.default_rng(0).choice(list("abcé1"), 499))
    script = speak([1, text, 1])[0].reshape(-1, FRAME)
    quiet = speak([2 * len(script)])[0].reshape(len(script), -1)
    assert recognizer.transcribe(np.hstack([script, quiet]).ravel(), RATE).text == text


def test_files_share_a_batch_and_a_bad_one_costs_only_its_own_result(recognizer, tmp_path):
    scripts = {"a.wav": [6, "ab", 9], "b.wav": [8, "c1", "bé", 20], "c.wav": [5, "éa", 12]}
    for name, script in scripts.items():
        soundfile.write(tmp_path / name, speak(script)[0], RATE)
    calls = spy_on_encoder(recognizer)
    with pytest.warns(UserWarning, match="missing.wav"):
        names = ["a.wav", "missing.wav", "b.wav", "c.wav"]
        results = list(recognizer.transcribe_all(tmp_path / name for name in names))
    assert "missing.wav" in results.pop(1).error
    assert list(map(timed, results)) == [speak(script)[1] for script in scripts.values()]
    assert list(map(len, calls)) == [3]


def test_transcribe_all_reads_only_a_little_ahead(recognizer):
    endless = itertools.count()
    samples = speak(PHRASES)[0]
    recognizer._batch_samples = 10 * RATE
    results = recognizer.transcribe_all((samples for _ in endless), RATE)
    assert next(endless) == 0
    assert next(results).text == recognizer.transcribe(samples, RATE).text
    assert next(endless) * len(samples) < 20 * RATE


def test_memory_does_not_grow_with_a_recording(recognizer, tmp_path):
    recognizer._batch_samples = 4 * RATE
    minute = speak([370, "ab", "c1", 375], rate=48000)[0]
    recognizer.transcribe(speak(PHRASES)[0], RATE)
    peaks = []
    for minutes in (1, 3):
        soundfile.write(tmp_path / "long.wav", np.tile(minute, minutes), 48000)
        tracemalloc.start()
        try:
            assert len(recognizer.transcribe(tmp_path / "long.wav").words) == 2 * minutes
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] - peaks[0] < 2**20  # The samples of two minutes take seven times as much.


def test_align_reports_speech_that_the_transcript_lacks(recognizer):
    samples, words = speak(PHRASES)
    with pytest.warns(UserWarning, match="lacks the speech"):
        result = recognizer.align(samples, "ab bc éa1 a'b 1é", RATE)
    assert timed(result) == words[:3] + words[6:]
    assert result.unwritten == [pytest.approx((words[3][1], words[5][2]))]
    assert result.unsaid == []


@pytest.mark.filterwarnings("ignore:much of the transcript")
def test_align_names_the_words_that_were_not_said(recognizer):
    samples, words = speak(PHRASES)
    text = [word for word, *_ in words]
    whole = recognizer.align(samples, " ".join(text), RATE)
    assert (whole.unsaid, whole.unwritten) == ([], [])
    result = recognizer.align(samples, " ".join([*text[:3], "béb", "ééé", *text[3:]]), RATE)
    assert (result.unsaid, result.unwritten) == ([3, 4], [])


def test_a_number_after_a_pause_is_a_word_of_its_own(recognizer, set_voice):
    """The model gives no space before the digit."""
    samples = speak([6, "ab", 8, "1", 10, "c1", 6])[0]
    samples[16 * FRAME : 17 * FRAME] = samples[:FRAME]
    set_voice([(0.4, 0.8), (1.2, 1.6), (2.2, 2.6)])
    assert recognizer.transcribe(samples, RATE).text == "ab 1 c1"


def test_a_recording_that_the_model_fails_on_costs_only_its_own_result(recognizer):
    def overflow(samples, frames):
        if np.abs(samples).max() < 0.5 * np.abs(good).max():
            raise ValueError("not finite")

    good, words = speak(PHRASES)
    bad = 0.3 * np.tile(good, 12)
    recognizer._batch_samples = 10 * RATE
    spy_on_encoder(recognizer, overflow)
    with pytest.warns(UserWarning, match="not finite"):
        results = list(recognizer.transcribe_all([good, bad, good], RATE))
    assert list(map(timed, results)) == [words, [], words]
    assert [x.error for x in results] == [None, "not finite", None]
    with pytest.raises(ValueError, match="not finite"):
        recognizer.transcribe(bad, RATE)


def test_threads_may_share_a_recognizer_that_has_not_loaded(recognizer):
    samples, words = speak(PHRASES)
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda x: recognizer.transcribe(x, RATE), 3 * [samples])
    assert list(map(timed, results)) == 3 * [words]
    assert gc.isenabled()


def test_an_abandoned_iterator_leaves_nothing_behind(recognizer):
    samples, words = speak(PHRASES)
    recognizer._batch_samples = 10 * RATE
    abandoned = recognizer.transcribe_all(itertools.repeat(samples), RATE)
    next(abandoned)
    assert timed(recognizer.transcribe(samples, RATE)) == words


@pytest.mark.parametrize("kind", KINDS)
def test_each_class_of_model_gives_ordered_times_at_any_length(tmp_path, set_voice, kind):
    warnings.simplefilter("ignore")  # A random model misses speech, and matches no text.
    save_transducer(tmp_path, kind)
    set_voice([(0, 100)])
    recognizer, recordings = Recognizer(tmp_path), noises(0.001, 0.01, 0.081, 0.64, 33.001)
    results = list(recognizer.transcribe_all(recordings, RATE))
    assert results[-1].words
    assert timed(results[-2]) == timed(recognizer.transcribe(recordings[-2], RATE))
    results += [recognizer.align(x, "Room 10", RATE) for x in recordings[3:]]
    assert results[-1].text == "Room 10"
    for result in results:
        times = [0, *(x for word in result.words for x in (word.start, word.end)), result.duration]
        assert (result.error, times) == (None, sorted(times))
