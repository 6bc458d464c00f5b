"""Handlers for a clean exit on SIGINT or SIGTERM."""

import os
import signal

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRACE_SECONDS = 10


def exit_on_signals() -> None:
    """Exit at once. For use during imports, which need no cleanup and fail on an exception."""
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: os._exit(0))


def interrupt_on_signals() -> None:
    """Raise KeyboardInterrupt on either signal."""
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, _raise_interrupt)


def _raise_interrupt(*_: object) -> None:
    """Raise only once, because Ctrl-C under `ros2 launch` delivers the signal twice."""
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    signal.alarm(_GRACE_SECONDS)  # Kills a process that hangs or suppresses the exception.
    raise KeyboardInterrupt
