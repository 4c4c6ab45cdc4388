"""Makes SIGTERM and SIGHUP stop a command as Ctrl-C does, so that it cleans up and records the run."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


class Terminated(KeyboardInterrupt):
    """An interrupt by one of TERMINATION_SIGNALS. Its argument is the signal number."""


def get_exit_status(interrupt: KeyboardInterrupt) -> int:
    """Return the conventional exit status for ``interrupt``: 128 plus the signal number."""
    return 128 + int(interrupt.args[0] if isinstance(interrupt, Terminated) else signal.SIGINT)


@contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """Raise Terminated on SIGTERM or SIGHUP within the context, if called from the main thread.

    A signal that is ignored, as under nohup, or that already has a handler, keeps its disposition.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    for signal_number in TERMINATION_SIGNALS:
        if signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, _raise_terminated)
    try:
        yield
    finally:
        _restore_default_handlers()


def _raise_terminated(signal_number: int, frame: FrameType | None) -> None:
    raise Terminated(signal_number)


def _restore_default_handlers() -> None:
    for signal_number in TERMINATION_SIGNALS:
        if signal.getsignal(signal_number) is _raise_terminated:
            signal.signal(signal_number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore_default_handlers)  # multiprocessing stops its workers with SIGTERM
