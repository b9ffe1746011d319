"""The arguments of `transduct finetune`."""

import argparse

from transduct._cli.messages import say, saying_warnings
from transduct._cli.speech.arguments import add_model_arguments, model_files
from transduct.speech import finetune
from transduct.speech._tuning.settings import EPOCHS, FEWEST_STEPS, LEARNING_RATE, PARTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `transduct finetune` to `parser`."""
    add = parser.add_argument
    add("manifest", metavar="MANIFEST", help="JSON lines with audio_filepath and text")
    add("-o", "--output", required=True, metavar="FOLDER", help="a new or empty folder")
    add_model_arguments(parser)
    add(
        "--train",
        default="head",
        type=str.lower,
        choices=PARTS,
        help="head leaves the encoder as it is, lora adds adapters to it, and all trains its "
        "weights too (default: head)",
    )
    add("--dev", metavar="MANIFEST", help="chooses the best step (default: a tenth of the lines)")
    add(
        "--keep",
        nargs="+",
        action="extend",
        metavar="AUDIO",
        help="recordings or folders, without text, that the model should stay good at",
    )
    add("--resume", action="store_true", help="go on from the last checkpoint in the folder")
    length = parser.add_mutually_exclusive_group().add_argument
    usual = f"(default: {EPOCHS}, and at least {FEWEST_STEPS} steps)"
    length("--epochs", type=float, metavar="N", help=f"passes over the lines {usual}")
    length("--steps", type=int, metavar="N", help="in place of --epochs")
    add(
        "--batch-size",
        type=int,
        metavar="N",
        help="lines in a step, on all ranks together (default: 8 to 128, by the number of lines)",
    )
    add(
        "--learning-rate",
        type=float,
        default=LEARNING_RATE,
        metavar="X",
        help="at its peak (default: %(default)s)",
    )
    add("--seed", type=int, default=0, metavar="N", help="for the held-out lines and the batches")
    add("--cache", metavar="FOLDER", help="leave the encoded speech here, for later runs")
    parser.set_defaults(run=_finetune)


def _finetune(arguments: argparse.Namespace) -> int:
    """Calls `finetune`, which has a keyword of the same name for every argument."""
    model_files(arguments.model)  # Refuses a path that holds no model.
    options = {name: value for name, value in vars(arguments).items() if name != "run"}
    try:
        with saying_warnings():
            finetune(**options, log=say)
    except KeyboardInterrupt:
        say("stopped: to go on from the last checkpoint, repeat the command with --resume")
        raise
    return 0
