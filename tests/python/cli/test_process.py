"""The command as a process: what it imports, Ctrl-C and a closed pipe."""

import contextlib
import fcntl
import itertools
import os
import re
import signal
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest
import soundfile

import transduct
from tone_parakeet import RATE, speak
from transduct._runtime.whole_files import whole_file

TIMEOUT = 300
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(Path(transduct.__file__).resolve().parents[1]),
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}


def start(*arguments, **streams):
    return subprocess.Popen([sys.executable, *arguments], env=ENVIRONMENT, **streams)


@pytest.mark.parametrize(
    ("line", "status", "also_unused"),
    [
        ("info", 0, {"av", "pysubs2", "regex", "scipy", "tqdm"}),
        ("align --help", 0, {"av", "pysubs2", "regex", "scipy", "tqdm"}),
        ("transcribe none.wav --model any --plot a.png", 2, set()),
    ],
)
def test_a_quick_start(line, status, also_unused):
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    process = start("-X", "importtime", "-m", "transduct", *line.split(), **streams)
    imported = {x.split("|")[-1].strip() for x in process.communicate()[1].splitlines()}
    assert process.returncode == status
    assert "numpy" in imported
    assert imported.isdisjoint({"torch", "transformers", "matplotlib", *also_unused})


@pytest.mark.parametrize("moment", ["starting", "importing", "writing"])
def test_ctrl_c(talk, tone_folder, moment):
    """The second result goes to a pipe that nobody opens, so the command can't end by itself."""
    soundfile.write("second.wav", speak(["ab", 20])[0], RATE)
    Path("out").mkdir()
    os.mkfifo("out/second.txt")
    line = "-m", "transduct", "transcribe", "talk.wav", "second.wav", "--model", tone_folder
    flags = ["-X", "importtime"] if moment != "writing" else []
    with start(*flags, *line, "-o", "out", stderr=subprocess.PIPE, text=True) as process:
        try:
            if moment != "writing":
                module = " torch." if moment == "importing" else " transduct.speech."
                assert any(module in imported for imported in process.stderr)
            while moment == "writing" and not Path("out/talk.txt").exists():
                assert process.poll() is None
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=TIMEOUT)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert "Traceback" not in said
    written = {x.name: x.read_text("utf-8") for x in Path("out").iterdir() if not x.is_fifo()}
    assert written == ({"talk.txt": "ab bé'c a1. cab b\n"} if moment == "writing" else {})


def test_a_process_that_ends_while_it_writes_leaves_nothing(tmp_path):
    """Ctrl-C during an import ends the process at once, as a kill does."""
    with whole_file(tmp_path / "checked.jsonl") as file:
        file.write(b"line")
        assert not list(tmp_path.iterdir())
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"line"]


def test_a_terminal_shows_progress_and_then_only_messages(command, monkeypatch):
    seconds = itertools.count(step=2)  # A bar is drawn again only after a while.
    monkeypatch.setattr("tqdm.std.time", lambda: next(seconds))
    soundfile.write("silent.wav", [0.0] * RATE, RATE)
    soundfile.write("talk.wav", speak([5, "ab", 800])[0], RATE)
    screen, device = os.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with open(device, "w") as terminal, contextlib.redirect_stderr(terminal):
        status, out, _ = command("transcribe", "silent.wav", "talk.wav")
    shown = b""
    with open(screen, "rb", buffering=0) as reader, contextlib.suppress(OSError):
        while part := reader.read(4096):
            shown += part
    assert (status, out) == (0, "silent.wav\t\ntalk.wav\tab\n")
    assert re.search(r"recordings: +50%", shown.decode())
    assert re.search(r"talk\.wav: +100%", shown.decode())
    assert b"\rtransduct: silent.wav: warning: no words were heard\r\n" in shown
    assert re.search(rb"\r +\r$", shown)


def test_a_closed_pipe_ends_it_quietly(command, talk):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):  # Closing it flushes it.
        assert command("transcribe", "talk.wav") == (141, "", "")


def test_a_model_that_is_not_to_be_had(command, talk, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    status, out, err = command("transcribe", "talk.wav", "--model", "nobody/nothing")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert err.startswith("transduct: the model nobody/nothing can't be loaded: ")


def test_a_full_disk_is_reported_once(command, talk):
    message = "transduct: talk.wav: {} can't be written: No space left on device\n"
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):  # Closing flushes it.
        assert command("transcribe", "talk.wav") == (2, "", message.format("standard output"))
    assert command("transcribe", "talk.wav", "-o", "/dev/full")[2] == message.format("/dev/full")


def test_closed_standard_streams(command, talk):
    with contextlib.redirect_stdout(None):
        outcome = command("transcribe", "talk.wav")
    assert outcome == (2, "", "transduct: standard output is closed, so give -o\n")
    with contextlib.redirect_stderr(None):
        assert command("transcribe", "none.wav") == (2, "", "")
