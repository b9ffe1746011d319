"""What the tests of `finetune` share."""

import warnings

import pytest

from transduct.speech import finetune


@pytest.fixture(scope="session")
def shelf(tmp_path_factory):
    """The tone model, a tiny random one, and a manifest. No test changes them."""
    from tiny_parakeet import save_tiny_model
    from tone_lessons import write_lessons
    from tone_parakeet import save_tone_model

    folder = tmp_path_factory.mktemp("tuning")
    save_tone_model(folder / "tone")
    save_tiny_model(folder / "tiny")
    write_lessons(folder)
    return folder


@pytest.fixture
def tune(shelf, tmp_path, monkeypatch):
    """Calls `finetune` in an empty folder, and leaves what it warned of in `tune.warnings`.

    Drawing the plot takes as long as these short runs, so the result's text stands for it.
    """
    import torch

    from tone_lessons import QUICK

    def run(manifest=shelf / "train.jsonl", output="tuned", **options):
        with warnings.catch_warnings(record=True) as caught, monkeypatch.context() as patch:
            patch.setattr("transduct.speech._tuning.run.draw", lambda x: repr(x).encode())
            warnings.simplefilter("always")
            try:
                return finetune(manifest, output, **{"model": shelf / "tone", **QUICK, **options})
            finally:
                run.warnings = "\n".join(str(x.message) for x in caught)

    monkeypatch.chdir(tmp_path)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)
