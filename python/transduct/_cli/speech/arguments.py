"""The arguments that the commands with a speech model share, and their checks."""

import argparse
import os
from pathlib import Path

from transduct.speech._recognizer import DEFAULT_MODEL


def add_model_arguments(parser: argparse.ArgumentParser, with_dtype: bool = True) -> None:
    """Add --model, --device and perhaps --dtype."""
    add = parser.add_argument
    add(
        "--model",
        default=DEFAULT_MODEL,
        help="a name on the model hub, a folder, or a peft adapter's folder (default: %(default)s)",
    )
    add(
        "--device",
        default="auto",
        help="where the model runs, such as cpu or cuda (default: an accelerator if there is one)",
    )
    if with_dtype:
        add(
            "--dtype",
            default="auto",
            type=str.lower,
            help="the encoder's, such as float32 (default: the fastest that keeps the word error)",
        )


def model_files(name: str) -> list[Path]:
    """The files of a model's folder, which no output may overwrite. A name on the hub has none.

    Raises ValueError for a path that holds no model.
    """
    if os.path.isdir(name):
        if not any(Path(name, x).is_file() for x in ("config.json", "adapter_config.json")):
            raise ValueError(f"the folder {name} holds no model: it has no config.json")
        return list(Path(name).iterdir())
    # A name on the hub is "model" or "owner/model".
    is_path = os.path.exists(name) or name.startswith((os.sep, ".", "~")) or name.count("/") > 1
    if is_path:
        raise ValueError(f"the model {name} is neither a folder nor a name on the model hub")
    return []
