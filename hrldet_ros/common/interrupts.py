"""Orderly exit of a command on SIGINT, SIGTERM or SIGHUP."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_CLEANUP_TIMEOUT_SECONDS = 30


@dataclass
class _InterruptState:
    signal_number: int = 0
    deferral_depth: int = 0
    is_pending: bool = False


_state = _InterruptState()


@contextmanager
def exit_on_stop_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt in the block on a stop signal, then exit with 128 + its number.

    An ignored signal, such as SIGHUP under nohup, stays ignored.
    """
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous_handlers[number] = signal.signal(number, _handle_stop_signal)
    try:
        yield
    except BaseException:  # Libraries convert a KeyboardInterrupt to other exception types.
        if _state.signal_number:
            raise SystemExit(128 + _state.signal_number) from None
        raise
    finally:
        if _state.signal_number:
            signal.alarm(0)
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        _state.signal_number, _state.is_pending = 0, False


@contextmanager
def defer_stop_signals() -> Iterator[None]:
    """Delay the KeyboardInterrupt of `exit_on_stop_signals` until the block has ended."""
    _state.deferral_depth += 1
    try:
        yield
    finally:
        _state.deferral_depth -= 1
    if _state.is_pending and not _state.deferral_depth:
        _state.is_pending = False
        raise KeyboardInterrupt


def _handle_stop_signal(number: int, _frame: object) -> None:
    # `timeout` and systemd send a second signal at once, which must not interrupt the cleanup.
    if _state.signal_number:
        if number == signal.SIGINT and not _state.deferral_depth:
            raise KeyboardInterrupt
        return
    _state.signal_number = number
    signal.alarm(_CLEANUP_TIMEOUT_SECONDS)  # SIGALRM ends a process whose cleanup is blocked.
    if _state.deferral_depth:
        _state.is_pending = True
    else:
        raise KeyboardInterrupt
