"""Import scripts without running their `main`, in a separate process.

Usage: script_loader.py PATH...  The output is a JSON object from each path to its traceback, or to
null if it imported. Scripts set environment variables, so pytest's process must not import them.
"""

import ast
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import json
import runpy
import sys
import traceback
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from unittest import mock

LAUNCH_PACKAGES = ("ament_index_python", "launch", "launch_ros")
OPTIONAL_PACKAGES = ("nncf", "openvino", "sahi", "tensorrt", "trackeval")
"""`make setup` installs none of these, and OpenVINO and NNCF send telemetry when imported."""


class MockImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Provides a mock for each of `packages` and for all their submodules."""

    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in self.packages:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__spec__=spec, __path__=[], __name__=spec.name)

    def exec_module(self, module):
        """A mock has no code to execute."""


@contextmanager
def mock_packages(packages):
    with mock.patch.object(sys, "meta_path", [MockImporter(packages), *sys.meta_path]):
        yield


def import_script(path):
    """Execute the module level of `path`, and the imports of this package inside its functions."""
    with mock.patch.object(sys, "path", [str(path.parent), *sys.path]):
        runpy.run_path(str(path))
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom) and "hrldet_ros" in ast.unparse(node):
            exec(compile(ast.Module([node], []), path, "exec"), {})


def list_launch_arguments(path):
    """Return `name` for each declared argument, and `name:=choice` for each of its choices."""
    with mock.patch.dict(sys.modules), mock_packages(LAUNCH_PACKAGES):
        for name in [name for name in sys.modules if name.partition(".")[0] in LAUNCH_PACKAGES]:
            del sys.modules[name]
        namespace = runpy.run_path(str(path))
        namespace["generate_launch_description"]()
    return {
        call.args[0] + suffix
        for call in namespace["DeclareLaunchArgument"].call_args_list
        for suffix in ("", *(f":={choice}" for choice in call.kwargs.get("choices", ())))
    }


def main():
    errors = dict.fromkeys(sys.argv[1:])
    with mock_packages(LAUNCH_PACKAGES + OPTIONAL_PACKAGES), redirect_stdout(sys.stderr):
        for path in errors:
            try:
                import_script(Path(path))
            except (Exception, SystemExit):
                errors[path] = traceback.format_exc()
    print(json.dumps(errors))


if __name__ == "__main__":
    main()
