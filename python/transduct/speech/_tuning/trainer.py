"""transformers' Trainer, with our batches, and checkpoints of only the weights that are trained."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from transduct.speech._tuning.batches import Loader
from transduct.speech._tuning.evaluation import Evaluator, Score, encode
from transduct.speech._tuning.folder import OutputFolder
from transduct.speech._tuning.output_rows import OutputRows
from transduct.speech._tuning.parameters import make_optimizer, trained_weights
from transduct.speech._tuning.ranks import Ranks
from transduct.speech._tuning.result import Tuning
from transduct.speech._tuning.settings import Schedule, Settings

WEIGHTS = "model.safetensors"
_WARMUP_SHARE, _LONGEST_WARMUP = 0.1, 1000
_LOGGED_LOSSES = 200  # About this many points make the curve of the training loss.
# A step is bad if its loss or gradient is not finite. The run stops after this many in a row, and
# only this many get a warning of their own.
_MOST_BAD_STEPS = 10


class _Arguments(transformers.TrainingArguments):  # type: ignore[misc]
    @property
    def n_gpu(self) -> int:
        """Several cards take several ranks. DataParallel can't divide our batches."""
        return min(int(super().n_gpu), 1)

    @property
    def device(self) -> Any:
        """The card that the user named. Without a launcher, Trainer would take the first."""
        super().device  # noqa: B018 (This sets up the state.)
        return self.distributed_state.device


@dataclasses.dataclass
class RunMonitor(transformers.TrainerCallback):  # type: ignore[misc]
    """Skips steps that are not finite, evaluates, and commits checkpoints.

    Every rank makes the same choices.
    """

    identity: dict[str, Any]  # The settings and digests that a resumed run must share.
    result: Tuning
    best: Score
    schedule: Schedule
    evaluate: Evaluator
    folder: OutputFolder
    ranks: Ranks
    # The file and number of each line in this step's micro-batches whose loss is not finite.
    non_finite_lines: list[str] = dataclasses.field(default_factory=list)
    bad_steps: int = 0
    _bad_in_a_row: int = 0
    _bad_steps_at_log: int = 0
    _bar: Any = None

    def record(self) -> dict[str, Any]:
        return {"identity": self.identity, "result": vars(self.result), "best": self.best}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar = self.ranks.progress("training", self.schedule.steps, state.global_step)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """One gradient that is not finite would ruin every weight, so its step changes none."""
        weights = trained_weights(parts["model"]).values()
        sums = [x.grad.sum() for x in weights if x.grad is not None]  # The same on every rank.
        is_finite = bool(torch.stack(sums).isfinite().all())
        non_finite_lines, self.non_finite_lines = self.ranks.gather(self.non_finite_lines), []
        if is_finite and not non_finite_lines:
            self._bad_in_a_row = 0
            return
        parts["model"].zero_grad()
        self.bad_steps, self._bad_in_a_row = self.bad_steps + 1, self._bad_in_a_row + 1
        if self.bad_steps <= _MOST_BAD_STEPS:
            cause = f"the loss of one of these is not finite: {'; '.join(non_finite_lines)}"
            cause = cause if non_finite_lines else "its gradient is not finite"
            self.ranks.warn(f"step {state.global_step + 1} is skipped, since {cause}")

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        step, schedule = state.global_step, self.schedule
        self._bar.update()
        if self._bad_in_a_row == _MOST_BAD_STEPS:
            self.ranks.warn(
                f"training stops at step {step}, after {_MOST_BAD_STEPS} steps in a row that were "
                "not finite: try a lower learning rate"
            )
            control.should_training_stop = True
        elif step % schedule.steps_between_evaluations == 0 or step == schedule.steps:
            self._score(step, parts["model"])
            control.should_log = control.should_save = True

    def _score(self, step: int, network: Any) -> None:
        score = self.evaluate(network)
        self.result.word_errors[step] = score.word_error
        # Of equal steps the later one has learnt more, but the starting model must be beaten.
        is_best = score < self.best or (score == self.best and self.result.best_step > 0)
        # A diverged model emits nothing, which would beat a word error above 100 %.
        if is_best and not score.has_diverged:
            self.best, self.result.best_step = score, step
        self._bar.set_postfix_str(f"held-out word error {score.word_error:.1%}")
        self.ranks.say(
            f"step {step} of {self.schedule.steps}: held-out word error {score.word_error:.1%}"
        )

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        # Trainer makes up a loss for a step that had no finite one.
        if "loss" in logs and self._bad_steps_at_log == self.bad_steps:
            self.result.losses[state.global_step] = logs["loss"]
        self._bad_steps_at_log = self.bad_steps

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.ranks.wait()  # Each rank saves its own random state.
        if self.ranks.is_first:
            self.folder.commit(self.record(), state.global_step, self.result.best_step)
        self.ranks.wait()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class _Trainer(transformers.Trainer):  # type: ignore[misc]
    loader: Loader
    monitor: RunMonitor

    def get_train_dataloader(self) -> Loader:
        return self.loader

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        return dataclasses.replace(dataloader, skipped=num_batches)

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> Any:
        loss = model(
            encoder_outputs=encode(self.model, inputs["audio_inputs"], self.monitor.evaluate.dtype),
            labels=inputs["labels"],
            decoder_input_ids=inputs["decoder_input_ids"],
            reduction="mean_volume",  # Every token counts the same, in a long line or a short one.
        ).loss
        if not loss.isfinite():
            self.monitor.non_finite_lines += inputs["places"]
        return loss

    def floating_point_ops(self, inputs: Any) -> int:
        return 0

    def save_model(self, output_dir: str, *_: Any, **__: Any) -> None:
        if self.args.should_save:
            Path(output_dir).mkdir(exist_ok=True)
            weights = {name: x.detach().cpu() for name, x in trained_weights(self.model).items()}
            safetensors.torch.save_file(weights, Path(output_dir, WEIGHTS))


def train(
    network: Any, loader: Loader, settings: Settings, monitor: RunMonitor, rows: OutputRows
) -> None:
    """Trains from the last step that `monitor` has scored to the end of its schedule."""
    steps, done = monitor.schedule.steps, max(monitor.result.word_errors)
    if done == steps:
        return
    arguments = _Arguments(
        str(monitor.folder.work),
        max_steps=steps,
        gradient_accumulation_steps=loader.parts,
        warmup_steps=min(math.floor(_WARMUP_SHARE * steps), _LONGEST_WARMUP),
        seed=settings.seed,
        use_cpu=monitor.ranks.device.type == "cpu",
        save_strategy="no",  # The monitor asks for each checkpoint.
        logging_steps=math.ceil(steps / _LOGGED_LOSSES),
        log_level="error",
        log_level_replica="error",
        disable_tqdm=True,
        report_to="none",
        ddp_find_unused_parameters=False,
    )
    optimizer = make_optimizer(network, settings.train, settings.learning_rate)
    trainer = _Trainer(network, arguments, callbacks=[monitor, rows], optimizers=(optimizer, None))
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise ValueError("finetune needs the whole model on each rank: turn off FSDP and DeepSpeed")
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.loader, trainer.monitor = loader, monitor
    try:
        trainer.train(str(monitor.folder.checkpoint(done)) if done else None)
    finally:
        monitor.close()
    if monitor.bad_steps > _MOST_BAD_STEPS:
        monitor.ranks.warn(f"{monitor.bad_steps} steps were skipped, since they were not finite")
