"""The launch file and the scripts are outside the package, so nothing else imports them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SCRIPT_DIRECTORIES = ("launch", "benchmarks", "training", "tools")


def list_scripts(pattern):
    paths = (path for name in SCRIPT_DIRECTORIES for path in (ROOT / name).rglob(pattern))
    return sorted(str(path.relative_to(ROOT)) for path in paths)


def collect_import_errors(paths):
    command = [sys.executable, ROOT / "test/script_loader.py", *paths]
    return json.loads(subprocess.check_output(command, cwd=ROOT))


@pytest.fixture(scope="module")
def import_errors():
    pytest.importorskip("rclpy")
    return collect_import_errors(list_scripts("*.py"))


@pytest.mark.parametrize("path", list_scripts("*.py"))
def test_python_script_imports(path, import_errors):
    assert import_errors[path] is None, import_errors[path]


@pytest.mark.parametrize("path", list_scripts("*.sh"))
def test_shell_script_parses(path):
    result = subprocess.run(["bash", "-n", ROOT / path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    "source", ["import hrldet_ros.absent", "def main():\n    from hrldet_ros import absent"]
)
def test_loader_reports_a_stale_import(source, tmp_path):
    (path := tmp_path / "script.py").write_text(source)
    assert re.search("Error: .*absent", collect_import_errors([path])[str(path)])
