"""Decides whether a text is what was said in a stretch of audio."""

import functools
import textwrap
from dataclasses import replace
from typing import NamedTuple

from transduct._decode.decoder import Decoder
from transduct.speech._checking.allowance import (
    Context,
    Spelt,
    allowance,
    could_be_said,
    spell_out,
)
from transduct.speech._checking.local_loss import LocalLoss
from transduct.speech._checking.model_output import ModelOutput
from transduct.speech._letters import letters, scripts_of
from transduct.speech._model import SpeechModel
from transduct.speech._recognition.tokens import TokenReader
from transduct.speech._word_error import Difference, Term, differences, terms_of
from transduct.speech._words import locate

# The nats for each differing letter, if a difference is too long for its loss.
_UNWEIGHED_LETTER = 1.5
# Blanks skip speech cheaply, so each heard letter that the text lacks adds these nats.
_HEARD_LETTER = 0.5
_WORDLESS_SECONDS = 1.2  # This much voice with no words, heard or written, is a problem.
_MOST_WRONG_SHARE = 0.7  # A text with more than this share of wrong words is another recording's.
_CUT_OFF_EDITS = 3  # With fewer edits than this, the last word merely has another ending.
_SURE_WEIGHT = 1.5  # The least weight of a problem that the loss does not measure.
_MOST_MESSAGES = 3
_QUOTED_CHARACTERS = 70


class Finding(NamedTuple):
    """Something that may be wrong with a text. A weight above 1 makes it a problem."""

    weight: float
    message: str
    words: int = 0  # How many of the text's words the finding is about.


class CheckResult(NamedTuple):
    score: float  # 1 if the text has the model's words, and below 0.5 if it has a problem.
    problem: str | None


def _quoted(text: str, terms: list[Term]) -> str:
    words = text[terms[0].start : terms[-1].end]
    short = textwrap.shorten(words[: 2 * _QUOTED_CHARACTERS], _QUOTED_CHARACTERS, placeholder="")
    short = short or words[:_QUOTED_CHARACTERS]
    return f"'{short}'" if len(words) <= _QUOTED_CHARACTERS else f"'{short} ...'"


def _message(text: str, hypothesis: str, difference: Difference, seconds: float) -> str:
    written, heard, position = difference
    if not written:
        return f"the text lacks {_quoted(hypothesis, heard)}, which is said at {seconds:.1f} s"
    if heard:
        return (
            f"the text has {_quoted(text, written)} where {_quoted(hypothesis, heard)} is said, "
            f"at {seconds:.1f} s"
        )
    if hypothesis and position == len(hypothesis):
        return f"the speech ends at {seconds:.1f} s, before the text's {_quoted(text, written)}"
    return f"the text has {_quoted(text, written)}, which is not said at {seconds:.1f} s"


class TextChecker:
    """Compares texts with the output of one model."""

    def __init__(self, model: SpeechModel) -> None:
        self._model, self._read_tokens = model, TokenReader(model)
        self._decoder_for = functools.lru_cache(maxsize=4)(self._make_decoder)

    def __call__(self, text: str, output: ModelOutput, strictness: float = 1) -> CheckResult:
        """Checks one text. Each difference's allowance is divided by `strictness`."""
        result = self._check(text, output, strictness)
        # On a short or noisy line the model may take one language for another.
        scripts = scripts_of(text)
        is_foreign = scripts and not scripts_of(output.hypothesis) <= scripts
        if result.problem and is_foreign and (second := self._read_again(output, scripts)):
            other = self._check(text, second, strictness)
            return result if other.problem else other
        return result

    def _make_decoder(self, scripts: frozenset[str]) -> Decoder | None:
        try:
            return self._model.decoder(suppressed=self._model.speller.outside(scripts))
        except ValueError:  # The model can't be kept to these scripts.
            return None

    def _read_again(self, output: ModelOutput, scripts: frozenset[str]) -> ModelOutput | None:
        """Decodes the frames again with only these scripts. Returns None if that gives no words."""
        decoder = self._decoder_for(scripts)
        if decoder is None or len(output.frames) == 0:
            return None
        best = decoder.decode(output.frames[None])[0][0]
        tokens = self._read_tokens(best, output.times.tolist())
        words = [locate(x, tokens) for x in self._model.speller.read(best.tokens, warns=False)]
        return replace(output, words=words) if words else None

    def _check(self, text: str, output: ModelOutput, strictness: float) -> CheckResult:
        """Weighs each difference, and each gap that has no words. The worst sets the score."""
        loss, terms = LocalLoss(self._model, output), terms_of(text)
        found = differences(text, loss.hypothesis, trims=True)
        if not terms and (found or not output.words):
            return CheckResult(0.0, "the text has no words")
        line_words = max(len(terms), len(output.words))
        weighed = (self._weigh(text, output, loss, x, line_words) for x in found)
        findings = [x._replace(weight=strictness * x.weight) for x in weighed]
        with_text = {i for x in found if x.written for i in _gaps_of(loss.words_in(x))}
        findings += [
            _wordless(output, i) for i in range(len(output.words) + 1) if i not in with_text
        ]
        score = 1 / (1 + max([0.0, *(finding.weight for finding in findings)]))
        problems = [finding for finding in findings if finding.weight > 1]
        messages = [finding.message for finding in problems[:_MOST_MESSAGES]]
        if len(problems) > _MOST_MESSAGES:
            messages.append(f"and {len(problems) - _MOST_MESSAGES} more")
        wrong = sum(finding.words for finding in problems)
        if len(problems) > 1 and wrong > _MOST_WRONG_SHARE * len(terms):
            messages[0] = f"the text seems to be another recording's: {messages[0]}"
        return CheckResult(score, "; ".join(messages) or None)

    def _weigh(
        self, text: str, output: ModelOutput, loss: LocalLoss, difference: Difference, words: int
    ) -> Finding:
        """The finding for one difference, whose weight is its loss over its allowance.

        `words` is the number of words in the line, as `Context.line_words`.
        """
        spelt = spell_out(difference)
        if spelt.edits == 0:  # Only the spelling of a number differs.
            return Finding(0, "")
        written, inside = difference.written, loss.words_in(difference)
        heard = output.words[inside.start : inside.stop]
        context = Context(
            min((word.confidence for word in heard), default=1.0),
            0.0 if heard else output.voice_seconds(*output.gap_before(inside.start)),
            words,
        )
        position = output.words[inside.start - 1].end if inside.start > 0 else output.start
        seconds = output.seconds(heard[0].start if heard else position)
        message = _message(text, loss.hypothesis, difference, seconds)
        known = letters(self._model.speller.nearest(spelt.in_words))
        if 2 * len(known) < len(spelt.written):  # Words that the model can't write have no loss.
            return Finding(
                0 if could_be_said(spelt, context) else _SURE_WEIGHT, message, len(written)
            )
        wordings = {text[written[0].start : written[-1].end]} if written else set()
        if written and not any(term.has_tenths for term in written):  # `in_words` lacks the point.
            wordings.add(spelt.in_words)
        cost = loss.cost(difference, sorted(wordings))
        cost = _UNWEIGHED_LETTER * spelt.edits if cost is None else max(cost, 0)
        if not written:
            cost += _HEARD_LETTER * len(spelt.heard) * max(x.confidence for x in heard) ** 2
        weight = cost / allowance(difference, spelt, context)
        if 0 < inside.start <= inside.stop == len(output.words) and _is_cut_off(output, spelt):
            weight = max(weight, _SURE_WEIGHT)
            message += ", and the audio is cut off there"
        return Finding(weight, message, len(written))


def _is_cut_off(output: ModelOutput, spelt: Spelt) -> bool:
    """Whether a difference at the end of a line comes from audio that is cut off.

    The loss can't show that, since the model guesses the rest of a sentence.
    """
    if spelt.edits < _CUT_OFF_EDITS and len(spelt.written) <= len(spelt.heard) + 1:
        return False
    has_no_room = not spelt.heard and output.stop - output.words[-1].end <= 1
    return has_no_room or output.ends_abruptly()


def _gaps_of(words: range) -> range:
    """The gaps before, between and after these words, each by the number of the word after it."""
    return range(words.start, words.stop + 1)


def _wordless(output: ModelOutput, index: int) -> Finding:
    """The finding for voice before word `index` that has no words, heard or written."""
    start, stop = output.gap_before(index)
    seconds = output.voice_seconds(start, stop)
    message = (
        f"the text lacks the speech from {output.seconds(start):.1f} s "
        f"to {output.seconds(stop):.1f} s"
    )
    return Finding(seconds / _WORDLESS_SECONDS, message)
