"""A run of `finetune` on one rank, from inputs that were checked to the saved model."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import transformers

from transduct.speech._model import SpeechModel, load_network
from transduct.speech._new_tokens import add_tokens
from transduct.speech._processor import Processor
from transduct.speech._tuning import keep
from transduct.speech._tuning.batches import Collator, Loader, mix, repeat_rare
from transduct.speech._tuning.evaluation import Evaluator, Score, mean_frame
from transduct.speech._tuning.folder import PLOT, REPORT, OutputFolder, as_json
from transduct.speech._tuning.frames import FrameCache
from transduct.speech._tuning.output_rows import OutputRows, foreign_tokens, silence_unknown
from transduct.speech._tuning.parameters import centre_projector, digests_of, unfreeze
from transduct.speech._tuning.ranks import Ranks, keeping_global_state
from transduct.speech._tuning.result import Tuning, draw, from_json
from transduct.speech._tuning.settings import Settings, choose_schedule
from transduct.speech._tuning.speech_sets import LineFilter, divide
from transduct.speech._tuning.trainer import WEIGHTS, RunMonitor, train
from transduct.speech._tuning.utterances import Utterance, digest_of, digest_of_file
from transduct.speech._word_error import normalize
from transduct.torch import fuse

_FILES_AT_ONCE = 256
_MOST_SHOWN_TOKENS = 50
_FEWEST_HELD_OUT_WORDS = 50  # With fewer held-out words, a worse model often wins by chance.


@dataclass(frozen=True)
class Request:
    """The checked inputs of a run. `problems` has a message for each line that has a `problem`."""

    lines: list[Utterance]
    dev: list[Utterance] | None  # None if some of `lines` are to be held out.
    keep: list[str]  # The recordings of the speech to keep.
    problems: list[str]
    model: str | os.PathLike[str]
    settings: Settings
    folder: OutputFolder
    cache: Path


def _amount(lines: Sequence[Utterance]) -> str:
    minutes = sum(x.seconds for x in lines) / 60
    length = f"{minutes:.1f} minutes" if minutes < 120 else f"{minutes / 60:,.1f} hours"
    return f"{len(lines):,} line{'s' * (len(lines) != 1)} ({length})"


class _Run:
    """One run. The constructor loads the network, and refuses to resume with other inputs."""

    def __init__(self, request: Request, model: SpeechModel, ranks: Ranks) -> None:
        self._request, self._model, self._ranks = request, model, ranks
        self._identity: dict[str, Any] = vars(request.settings) | {"dtype": model.dtype}
        all_lines = [*request.lines, *(request.dev or [])]
        paths = list(dict.fromkeys([*(x.audio for x in all_lines), *request.keep]))
        found = ranks.map("checking", lambda x: [*map(digest_of_file, x)], paths, _FILES_AT_ONCE)
        digests = dict(zip(paths, found, strict=True))
        for line in all_lines:
            line.audio_digest = digests[line.audio]
        self._keep = {x: digests[x] for x in request.keep}
        self._identify("the manifest or its audio", [(x.audio_key, x.text) for x in request.lines])
        self._identify("the held-out speech", [(x.audio_key, x.text) for x in request.dev or []])
        self._identify("the speech to keep", [*self._keep.values()])

        self._network, self._processor = load_network(request.model), Processor(request.model)
        self._encoder_digest, self._model_digest = digests_of(self._network, self._processor)
        self._identify("the model", [self._model_digest])

    def _identify(self, name: str, items: Sequence[Any]) -> None:
        """Adds a digest to the run's identity, and refuses to resume a run that had another."""
        self._identity[f"digest of {name}"] = digest_of(items)
        self._request.folder.check_same(self._identity)

    def _label_speech_to_keep(self) -> list[Utterance]:
        request, model = self._request, self._model
        if not self._keep:
            return []
        kept = keep.label(
            self._keep, request.model, model, self._model_digest, request.cache, self._ranks
        )
        if not kept:
            raise ValueError("the model hears no words in the speech to keep")
        return kept

    def _add_tokens(self, lines: Sequence[Utterance]) -> list[str]:
        missing = self._processor.missing_characters(x.text for x in lines)
        added = add_tokens(self._network, self._processor, missing) if missing else []
        if added:
            shown = " ".join(added[:_MOST_SHOWN_TOKENS])
            shown += " ..." if len(added) > _MOST_SHOWN_TOKENS else ""
            self._ranks.warn(f"added tokens for the characters that the model lacks: {shown}")
        return added

    def _prepare(self) -> tuple[list[Utterance], Loader, RunMonitor]:
        """Reads the speech, holds some out, and scores the starting model if the run is new.

        The list that is returned has the lines to train on, with those of the speech to keep.
        """
        request, model, ranks = self._request, self._model, self._ranks
        settings, result = request.settings, Tuning(left_out=[*request.problems])
        kept = self._label_speech_to_keep()
        cache = None
        if settings.train == "head":
            cache = FrameCache(request.cache, model, self._encoder_digest)
            cache.check_space([*request.lines, *(request.dev or []), *kept])
        line_filter = LineFilter(model, cache, ranks, result.left_out)
        lines, kept = line_filter.readable(request.lines), line_filter.readable(kept)
        dev = request.dev and line_filter.readable(request.dev)
        if cache is not None:
            cache.release_encoder()

        result.added_tokens = self._add_tokens(lines)
        lines = line_filter.alignable(lines, self._processor)
        lines, dev = divide(lines, dev, settings.seed, ranks)
        schedule = choose_schedule(settings, len(lines), ranks.count)
        self._identify(
            "the set of lines that can be used", [x.audio_key for x in (*lines, *dev, *kept)]
        )
        self._identity["number of lines in a batch"] = schedule.batch_size
        request.folder.check_same(self._identity)
        result.held_out_lines = [x.number for x in dev if x.number is not None]
        result.held_out_words = sum(len(normalize(x.text).split()) for x in dev)
        ranks.say(
            f"training on {_amount(lines)} for {schedule.steps:,} steps of {schedule.batch_size}; "
            f"holding out {_amount(dev)}" + (f"; keeping {_amount(kept)}" if kept else "")
        )

        collator = Collator(self._processor, cache)
        streams = mix(
            repeat_rare(lines, result.added_tokens), kept, schedule.batch_size, settings.seed
        )
        loader = Loader(streams, collator, schedule.steps, ranks.index, ranks.count)
        evaluate = Evaluator(dev, collator, model.dtype, ranks)
        self._network.to(ranks.device)
        if record := request.folder.record():
            result, best = from_json(record["result"]), Score(*record["best"])
            ranks.say(f"resuming from step {max(result.word_errors)}")
        else:
            # The model emits no new token before it is trained, so this is the starting score.
            best = evaluate(self._network)
            result.word_errors[0] = best.word_error
            ranks.say(f"step 0 of {schedule.steps}: held-out word error {best.word_error:.1%}")
        monitor = RunMonitor(
            self._identity, result, best, schedule, evaluate, request.folder, ranks
        )
        return [*lines, *kept], loader, monitor

    def train_and_save(self) -> None:
        request, network, processor = self._request, self._network, self._processor
        lines, loader, monitor = self._prepare()
        mean = mean_frame(network, lines, monitor.evaluate.collator, self._model.dtype)
        new = range(self._model.config.vocab_size, network.config.vocab_size)
        foreign = foreign_tokens([x.text for x in lines], processor)
        transformers.set_seed(request.settings.seed)  # LoRA's weights start at random.
        merge_adapters = unfreeze(fuse(network), request.settings.train)
        undo_centring = centre_projector(network, mean)
        silence_unknown(network.joint.head, processor)
        rows = OutputRows(network.joint.head, foreign, new)
        train(network, loader, request.settings, monitor, rows)
        result = monitor.result
        if not self._ranks.is_first:
            return
        if result.best_step > 0:
            best = request.folder.checkpoint(result.best_step) / WEIGHTS
            # A checkpoint has only the weights that are trained.
            network.load_state_dict(safetensors.torch.load_file(best), strict=False)
            merge_adapters()
            undo_centring()
            vars(network.config).pop("use_cache", None)  # Trainer's addition.
        else:
            network, processor = load_network(request.model), Processor(request.model)
            result.added_tokens = []

        def write(folder: Path) -> None:
            network.save_pretrained(folder)
            processor.save_pretrained(folder)
            (folder / PLOT).write_bytes(draw(result))
            (folder / REPORT).write_bytes(as_json(monitor.record()))

        request.folder.save(write)


def _report(result: Tuning, output: Path, ranks: Ranks) -> None:
    if result.best_step == 0:
        ranks.warn("no step beat the starting model on the held-out lines, so it is saved")
    elif result.held_out_words < _FEWEST_HELD_OUT_WORDS:
        ranks.warn(
            f"{result.held_out_words} held-out words are too few to show that the saved model is "
            "the better one: give more speech, or more lines to --dev"
        )
    won_on_characters = result.best_step > 0 and result.after == result.before
    ranks.say(
        f"held-out word error: {result.before:.1%} before, {result.after:.1%} after, "
        f"on {result.held_out_words:,} words"
        + (", with fewer wrong characters" if won_on_characters else "")
    )
    ranks.say(f"saved the model of step {result.best_step} in {output}, with {PLOT}")


def run(request: Request, device: str, dtype: str, log: Callable[[str], object] | None) -> Tuning:
    """Runs or resumes the training. Every rank calls this function, and gets the same result."""
    folder, batch_size = request.folder, request.settings.batch_size
    with keeping_global_state(), contextlib.ExitStack() as lock:
        model = SpeechModel(request.model, device, dtype)
        ranks = Ranks(model.device, log)
        if ranks.device != model.device:  # A launcher has given this rank another card.
            model = SpeechModel(request.model, ranks.device, dtype)
        if batch_size is not None and batch_size < ranks.count:
            raise ValueError(f"a batch of {batch_size} can't be shared by {ranks.count} ranks")
        if ranks.is_first:
            lock.enter_context(folder.locked())
        ranks.wait()
        if not all(ranks.gather([folder.work.is_dir()])):
            raise ValueError(f"{folder.path} must be on a disk that all the hosts share")
        if request.problems:
            count = len(request.problems)
            ranks.warn(
                f"left out {count:,} line{'s' * (count > 1)} with a problem, "
                f"such as {request.problems[0]}"
            )
        is_trained = folder.is_trained
        work = _Run(request, model, ranks)
        ranks.wait()
        if not is_trained:
            work.train_and_save()
        if ranks.is_first:
            folder.move_into_place()
        lock.close()
        (record,) = ranks.gather([folder.record() or {}] if ranks.is_first else [])
        result = from_json(record["result"])
        _report(result, folder.path, ranks)
        return result
