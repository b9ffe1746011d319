"""Decides whether a text is what was said in a stretch of audio."""

import functools
import textwrap
from dataclasses import replace
from typing import NamedTuple

from transduct._decode.decoder import Decoder
from transduct.speech._checking.allowance import (
    Circumstances,
    Spelt,
    allowance,
    could_be_said,
    spell_out,
)
from transduct.speech._checking.evidence import Evidence
from transduct.speech._checking.local_loss import LocalLoss
from transduct.speech._letters import letters, scripts_of
from transduct.speech._model import SpeechModel
from transduct.speech._recognition.tokens import TokenReader
from transduct.speech._word_error import Difference, Term, differences, terms_of
from transduct.speech._words import locate

_UNWEIGHED_LETTER = 1.5  # The nats that a letter stands for, in a difference too long to weigh.
_HEARD_LETTER = 0.5  # Blanks pass over speech cheaply, so a letter that was surely heard adds this.
_WORDLESS_SECONDS = 1.2  # So much voice that has no words, heard or written, is a problem.
_MOST_WRONG_SHARE = 0.7  # Of a text's words. With more, it is another recording's text.
_CUT_OFF_EDITS = 3  # Fewer letters than this differ in another ending of the last word.
_SURE_WEIGHT = 1.5  # The least for a problem that the loss does not measure.
_MOST_TOLD = 3
_QUOTED_CHARACTERS = 70


class Finding(NamedTuple):
    """Something that may be wrong with a text. A weight above 1 makes it a problem."""

    weight: float
    message: str
    words: int = 0  # How many of the text's it is about.


class Verdict(NamedTuple):
    score: float  # 1 if the text has the model's words, and below 0.5 if it has a problem.
    problem: str | None


def _quoted(text: str, terms: list[Term]) -> str:
    words = text[terms[0].start : terms[-1].end]
    short = textwrap.shorten(words[: 2 * _QUOTED_CHARACTERS], _QUOTED_CHARACTERS, placeholder="")
    short = short or words[:_QUOTED_CHARACTERS]
    return f"'{short}'" if len(words) <= _QUOTED_CHARACTERS else f"'{short} ...'"


def _told(text: str, hypothesis: str, difference: Difference, seconds: float) -> str:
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


class Judge:
    """Compares texts with the evidence of one model."""

    def __init__(self, model: SpeechModel) -> None:
        self._model, self._read_tokens = model, TokenReader(model)
        self._decoder_for = functools.lru_cache(maxsize=4)(self._make_decoder)

    def __call__(self, text: str, evidence: Evidence, strictness: float = 1) -> Verdict:
        """The loss that a difference may cost is divided by `strictness`."""
        verdict = self._verdict(text, evidence, strictness)
        # On a short or noisy line the model may take one language for another.
        scripts = scripts_of(text)
        is_foreign = scripts and not scripts_of(evidence.hypothesis) <= scripts
        if verdict.problem and is_foreign and (second := self._read_again(evidence, scripts)):
            other = self._verdict(text, second, strictness)
            return verdict if other.problem else other
        return verdict

    def _make_decoder(self, scripts: frozenset[str]) -> Decoder | None:
        try:
            return self._model.decoder(suppressed=self._model.speller.outside(scripts))
        except ValueError:  # The model can't be kept to these scripts.
            return None

    def _read_again(self, evidence: Evidence, scripts: frozenset[str]) -> Evidence | None:
        """The evidence of a model that may write only these scripts, if it then hears words."""
        decoder = self._decoder_for(scripts)
        if decoder is None or len(evidence.frames) == 0:
            return None
        best = decoder.decode(evidence.frames[None])[0][0]
        tokens = self._read_tokens(best, evidence.times.tolist())
        words = [locate(x, tokens) for x in self._model.speller.read(best.tokens, warns=False)]
        return replace(evidence, words=words) if words else None

    def _verdict(self, text: str, evidence: Evidence, strictness: float) -> Verdict:
        loss, terms = LocalLoss(self._model, evidence), terms_of(text)
        found = differences(text, loss.hypothesis, trims=True)
        if not terms and (found or not evidence.words):
            return Verdict(0.0, "the text has no words")
        line_words = max(len(terms), len(evidence.words))
        weighed = (self._weigh(text, evidence, loss, x, line_words) for x in found)
        findings = [x._replace(weight=strictness * x.weight) for x in weighed]
        with_text = {i for x in found if x.written for i in _gaps_of(loss.words_in(x))}
        findings += [
            _wordless(evidence, i) for i in range(len(evidence.words) + 1) if i not in with_text
        ]
        score = 1 / (1 + max([0.0, *(finding.weight for finding in findings)]))
        problems = [finding for finding in findings if finding.weight > 1]
        messages = [finding.message for finding in problems[:_MOST_TOLD]]
        if len(problems) > _MOST_TOLD:
            messages.append(f"and {len(problems) - _MOST_TOLD} more")
        wrong = sum(finding.words for finding in problems)
        if len(problems) > 1 and wrong > _MOST_WRONG_SHARE * len(terms):
            messages[0] = f"the text seems to be another recording's: {messages[0]}"
        return Verdict(score, "; ".join(messages) or None)

    def _weigh(
        self, text: str, evidence: Evidence, loss: LocalLoss, difference: Difference, words: int
    ) -> Finding:
        spelt = spell_out(difference)
        if spelt.edits == 0:  # Only the spelling of a number differs.
            return Finding(0, "")
        written, inside = difference.written, loss.words_in(difference)
        heard = evidence.words[inside.start : inside.stop]
        place = Circumstances(
            min((word.confidence for word in heard), default=1.0),
            0.0 if heard else evidence.voice_seconds(*evidence.gap_before(inside.start)),
            words,
        )
        position = evidence.words[inside.start - 1].end if inside.start > 0 else evidence.start
        seconds = evidence.seconds(heard[0].start if heard else position)
        message = _told(text, loss.hypothesis, difference, seconds)
        known = letters(self._model.speller.nearest(spelt.in_words))
        if 2 * len(known) < len(spelt.written):  # Words that the model can't write have no loss.
            return Finding(
                0 if could_be_said(spelt, place) else _SURE_WEIGHT, message, len(written)
            )
        wordings = {text[written[0].start : written[-1].end]} if written else set()
        if written and not any(term.has_tenths for term in written):  # That wording has no point.
            wordings.add(spelt.in_words)
        cost = loss.cost(difference, sorted(wordings))
        cost = _UNWEIGHED_LETTER * spelt.edits if cost is None else max(cost, 0)
        if not written:
            cost += _HEARD_LETTER * len(spelt.heard) * max(x.confidence for x in heard) ** 2
        weight = cost / allowance(difference, spelt, place)
        if 0 < inside.start <= inside.stop == len(evidence.words) and _is_cut_off(evidence, spelt):
            weight = max(weight, _SURE_WEIGHT)
            message += ", and the audio is cut off there"
        return Finding(weight, message, len(written))


def _is_cut_off(evidence: Evidence, spelt: Spelt) -> bool:
    """For a difference at the end. The model guesses the rest of a sentence, so its loss is low."""
    if spelt.edits < _CUT_OFF_EDITS and len(spelt.written) <= len(spelt.heard) + 1:
        return False
    has_no_room = not spelt.heard and evidence.stop - evidence.words[-1].end <= 1
    return has_no_room or evidence.ends_abruptly()


def _gaps_of(words: range) -> range:
    """The gaps before, between and after these words, each by the number of the word after it."""
    return range(words.start, words.stop + 1)


def _wordless(evidence: Evidence, index: int) -> Finding:
    """Voice before that word which neither the model nor the text has words for."""
    start, stop = evidence.gap_before(index)
    seconds = evidence.voice_seconds(start, stop)
    message = (
        f"the text lacks the speech from {evidence.seconds(start):.1f} s "
        f"to {evidence.seconds(stop):.1f} s"
    )
    return Finding(seconds / _WORDLESS_SECONDS, message)
