"""The one check that every output path of every command passes, before the command's work.

An output never replaces an input. It replaces the same command's own unmodified output. Any other
file it replaces only with `--overwrite`.
"""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.pipeline.outputs.inputs import Inputs, get_file_id
from hrldet_ros.pipeline.outputs.provenance import match_origin
from hrldet_ros.pipeline.outputs.writers import (
    OutputDirectory,
    OutputFile,
    list_directory_files,
    resolve_path,
)

Recognizer = Callable[[Path], bool]
"""Whether a file without a provenance record, such as one from release 0.3.0, has the exact format
that an option writes. It may raise ValueError, LookupError or TypeError instead of False."""


class OutputGuard:
    """`command` is such as `bag pack`. `overwrite` is None if it has no such option."""

    def __init__(self, command: str, inputs: Inputs, overwrite: bool | None = None) -> None:
        self._command, self._inputs, self._overwrite = command, inputs, overwrite
        self._options_by_file: dict[object, str] = {}
        self._options_by_directory: dict[Path, str] = {}

    def reserve_file(
        self, option: str, path: Path, recognize: Recognizer | None = None
    ) -> OutputFile:
        """Raise if `option` may not write the file `path`. Nothing is created yet."""
        origin = f"{self._command} {option}"

        def check_path() -> None:
            if output.is_special_file:
                self._refuse_input(option, path, self._inputs.find_read_file(path))
            elif output.target.exists():
                if not output.target.is_file():
                    file_type = "a directory" if output.target.is_dir() else "not a regular file"
                    raise HrldetError(
                        f"{option} {path} is {file_type}; expected the path of a file"
                    )
                self._check_replaceable(option, output.target, origin, recognize)

        output = OutputFile(path, origin, check_path)
        check_path()
        if not output.is_special_file:
            self._register_file(option, path, output.target)
        return output

    def reserve_directory(
        self, option: str, path: Path, member_pattern: str, arguments: object
    ) -> OutputDirectory:
        """Raise if `option` may not write the directory `path`, which is replaced as a whole.

        `member_pattern` matches the relative paths of the files that such a directory holds; one
        with other files is never replaced. Its content may be the only copy of a recording, so it
        counts as the command's own only if `arguments` are the same too.
        """
        origin = f"{self._command} {option} {arguments}"

        def check_path() -> None:
            if bag := self._inputs.find_enclosing_bag(output.target):
                raise HrldetError(
                    f"{option} {path} is inside the input bag {bag}; choose a path beside it"
                )
            if output.target.exists() and not output.target.is_dir():
                raise HrldetError(f"{option} {path} exists as a file; expected a directory")
            for file in list_directory_files(output.target):
                if not re.fullmatch(member_pattern, file.relative_to(output.target).as_posix()):
                    raise HrldetError(
                        f"{option} {path} exists and is not empty: it has {file.name}, which "
                        f"`hrldet {self._command}` does not write; choose another directory"
                    )
                self._check_replaceable(option, file, origin, None, path)

        output = OutputDirectory(path, origin, check_path)
        check_path()
        self.reserve_parent(option, output.target)
        return output

    def reserve_run_directory(
        self, option: str, path: Path, file_globs: Iterable[str], marker_globs: Iterable[str]
    ) -> None:
        """Raise if a training run in `path` would replace or adopt files that no run has written.

        The run writes `file_globs`. A match of `marker_globs` shows that the directory holds a
        run, which the trainer itself resumes or refuses.
        """
        self.reserve_parent(option, path)
        if not any(any(path.glob(pattern)) for pattern in marker_globs):
            for file in (file for pattern in file_globs for file in path.glob(pattern)):
                self.reserve_file(option, file)

    def reserve_parent(self, option: str, path: Path) -> None:
        """Raise if `option` cannot create files in the directory `path`."""
        if (directory := resolve_path(path)) in self._options_by_directory:
            return
        for parent in (directory, *directory.parents):
            if other_option := self._options_by_file.get(parent):
                raise HrldetError(
                    f"{option} needs {parent} as a directory; {other_option} writes it"
                )
            self._options_by_directory.setdefault(parent, option)
        existing = next(parent for parent in (directory, *directory.parents) if parent.exists())
        if not existing.is_dir():
            raise HrldetError(f"{option}: {existing} is a file; expected a directory")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise HrldetError(f"{option}: no permission to write in {existing}")

    def _register_file(self, option: str, path: Path, target: Path) -> None:
        file_id = get_file_id(target)
        other_option = self._options_by_file.get(target) or self._options_by_directory.get(target)
        if file_id and self._options_by_file.setdefault(file_id, option) != option:
            other_option = self._options_by_file[file_id]
        if other_option:
            raise HrldetError(f"{other_option} and {option} both write {path}; expected two paths")
        self._options_by_file[target] = option
        if target.parent not in self._options_by_directory:
            self.reserve_parent(option, target.parent)

    def _check_replaceable(
        self,
        option: str,
        file: Path,
        origin: str,
        recognize: Recognizer | None,
        directory: Path | None = None,
    ) -> None:
        self._refuse_input(option, file, self._inputs.find_read_file(file))
        if not os.access(file, os.W_OK):
            raise HrldetError(f"{option}: {file} is read-only; choose another path")
        is_own = match_origin(file, origin)
        if is_own is None and recognize:
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                is_own = recognize(file)
        if is_own:
            return
        self._refuse_input(option, file, self._inputs.find_contained_file(file))
        if not self._overwrite and file.stat().st_size:  # An empty file is what `mktemp` creates.
            subject = f"{directory} exists and is not empty: {file.name}" if directory else file
            suggestion = "delete it" if self._overwrite is None else "replace it with --overwrite"
            raise HrldetError(
                f"{option}: {subject} {'is' if directory else 'exists and is'} not an unmodified "
                f"output of this command; choose another path, or {suggestion}"
            )
        self._refuse_input(option, file, self._inputs.find_referenced_file(file))

    def _refuse_input(self, option: str, path: Path, input_path: Path | None) -> None:
        if input_path:
            raise HrldetError(
                f"{option}: writing {path} would overwrite {input_path}, which is among the "
                "inputs; choose another path"
            )
