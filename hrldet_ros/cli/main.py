"""The entry point."""

import io
import os
import signal
import sys
from contextlib import suppress

import typer

from hrldet_ros.cli import bag, bench, deploy, detect, evaluate, train
from hrldet_ros.cli.options import REFUSED
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.common.interrupts import exit_on_stop_signals

app = typer.Typer(
    help="Detect tiny objects in large drone frames.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("detect")(detect.detect_objects)
app.command("eval")(evaluate.evaluate_models)
app.add_typer(bag.app, name="bag")
app.add_typer(train.app, name="train")
app.command("distill")(train.distill_model)
app.command("export")(deploy.export_graphs)
app.command("bench")(bench.run_benchmark)
app.command("doctor")(deploy.check_machine)


def main(arguments: list[str] | None = None) -> None:
    # OpenCV's log would show a URL's password. Our own messages name the cause without it.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may not encode every label.
        sys.stdout.reconfigure(errors="backslashreplace")
    with exit_on_stop_signals():
        try:
            _run_command(arguments)
        except (HrldetError, OSError) as error:
            _discard_stdout_if_unwritable()
            if isinstance(error, BrokenPipeError):
                sys.exit(128 + signal.SIGPIPE)
            with suppress(OSError):  # The full disk may hold standard error too.
                print(f"error: {error}", file=sys.stderr)
            sys.exit(REFUSED)


def _run_command(arguments: list[str] | None) -> None:
    try:
        app(arguments, prog_name="hrldet")
    except SystemExit as exit_request:
        # Typer and Rich exit with status 1 on a closed pipe, which here means a missed requirement.
        if isinstance(exit_request.__context__, BrokenPipeError):
            raise exit_request.__context__ from None
        if sys.stdout:
            sys.stdout.flush()
        raise


def _discard_stdout_if_unwritable() -> None:
    """Otherwise the interpreter's last flush fails again, and replaces the exit status with 120."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    main()
