"""The threads that wait for messages through Gloo, in a process that is short of threads."""

from datetime import timedelta
from types import SimpleNamespace

from transduct.torch._distributed import gloo_work


def test_a_refused_thread_does_not_keep_later_receives_from_theirs(monkeypatch):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    def long_receive():
        message = SimpleNamespace(peer=1, is_long=True, steps=tuple, problem=lambda: None)
        return gloo_work.GlooTransfer(message, matcher=None)

    threads, first, second = gloo_work.WaitThreads(), long_receive(), long_receive()
    with monkeypatch.context() as patch:
        patch.setattr(gloo_work._thread, "start_new_thread", refuse)
        threads.start_soon(first)
    threads.start_soon(second)
    assert first.ends_within(timedelta(seconds=30)) and second.ends_within(timedelta(seconds=30))
    threads.stop()
