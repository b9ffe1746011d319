"""Tells the words that were said from those that a model invents where nobody speaks.

The weaker the evidence of voice under a word, the more confidence the word needs. That evidence is
the `Survey`, which has the voice detector's verdict and the power of each frame. A word's times are
frames too, and its `confidence` is the probability of its least likely token.
"""

import math

import numpy as np

from transduct.speech._recognition.survey import Survey
from transduct.speech._recognition.tokens import EARLY_FRAMES
from transduct.speech._words import HeardWord

# Where there is no voice, a word stays if all its tokens are likely, or their mean is high.
_CONFIDENT, _CONFIDENT_MEAN = 0.6, 0.85
_PLAUSIBLE = 0.4  # Where there may be faint voice, this confidence is enough.
# The detector still finds voice for some frames after the last word, while its sound fades. Sound
# counts as that fade if it has less than this share of the word's power.
_FADE_SECONDS, _FADED_SHARE = 0.32, 0.03  # 15 dB.
_CONFIDENT_IN_FADE = 0.8
# The detector may take a musical note for voice. A note is brief, and the median power of the sound
# around it is more than this share of its own peak.
_NOTE_SECONDS, _SURROUNDING_SECONDS, _MUSIC_SHARE = 0.32, 1, 0.1


def _is_in_fade(survey: Survey, word: HeardWord, before: HeardWord) -> bool:
    """Whether the word has no sound but the last of the word before it.

    A model that hears a recording end within a sentence tends to add a word there, such as "and".
    """
    start, fade = int(word.start), survey.frames(_FADE_SECONDS)
    if word.start - before.end > fade or survey.voice[start + fade : start + 2 * fade].any():
        return False
    loudest = survey.powers[int(before.start) : start].max(initial=0)
    since = min(math.ceil(before.end) + 2, start)  # A word's sound outlasts its tokens.
    return bool(survey.powers[since : start + fade].max(initial=0) < _FADED_SHARE * loudest)


def _is_in_music(survey: Survey, near: slice) -> bool:
    """Whether these frames have at most a moment of voice, amid other sound that goes on."""
    reach = survey.frames(_SURROUNDING_SECONDS)
    wide = slice(max(near.start - reach, 0), near.stop + reach)
    return bool(
        survey.voice[wide].sum() <= survey.frames(_NOTE_SECONDS)
        and np.median(survey.powers[wide]) > _MUSIC_SHARE * survey.powers[near].max(initial=0)
    )


def is_credible(survey: Survey, word: HeardWord, mean: float, before: HeardWord | None) -> bool:
    """Whether a heard word is kept.

    `mean` is the mean confidence of its tokens, and `before` is the last word that was kept,
    if any.
    """
    if mean >= _CONFIDENT_MEAN:
        return True
    # Only a word of letters alone is tested for a fade. A digit's token comes after its sound, so a
    # number that was said would seem to lie in one. A word with punctuation is spared too.
    if before is not None and word.text.isalpha() and _is_in_fade(survey, word, before):
        return word.confidence >= _CONFIDENT_IN_FADE
    # A token may come a little before its voice, so the frames just after the word count too.
    near = slice(int(word.start), math.ceil(word.end) + EARLY_FRAMES)
    if survey.voice[near].any() and _is_in_music(survey, near):
        return word.confidence >= _CONFIDENT
    least = _PLAUSIBLE if survey.possible_voice[near].any() else _CONFIDENT
    return bool(survey.voice[near].any()) or word.confidence >= least
