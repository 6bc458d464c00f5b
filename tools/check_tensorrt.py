"""Compare test/fake_tensorrt.py with the installed TensorRT bindings. No GPU is needed.

The tests run every TensorRT call of the package on the fake, which defines nothing else. If its
names and signatures exist in the real bindings, the package's calls are valid there too.
"""

import inspect
import re
import runpy
import sys
from pathlib import Path

import tensorrt

FAKE_NAMESPACE = runpy.run_path(str(Path(__file__).parents[1] / "test/fake_tensorrt.py"))


def accepts_arguments(real_method, fake_method):
    """Whether a documented pybind11 overload takes the fake's arguments, by name and in order."""
    names = list(inspect.signature(fake_method).parameters)[1:]
    for overload in re.findall(r"\w+\(self: [\w.]+,? ?(.*)\) ->", real_method.__doc__ or ""):
        parameters = re.findall(r"(?:^|, )(\w+): [^,=]+(=)?", overload)
        required_count = sum(not has_default for _, has_default in parameters)
        if [name for name, _ in parameters[: len(names)]] == names and required_count <= len(names):
            return True
    return False


def find_mismatches():
    for name, definition in FAKE_NAMESPACE.items():
        if getattr(definition, "__module__", "") != "<run_path>":
            continue
        if not hasattr(tensorrt, name):
            yield name
            continue
        has_constructor = not name.startswith("I") and "Flag" not in name
        for member, fake in vars(definition).items():
            if (member == "__init__" and has_constructor) or not member.startswith("_"):
                real = getattr(getattr(tensorrt, name), member, None)
                print(f"{name}.{member}")
                if real is None or (inspect.isfunction(fake) and not accepts_arguments(real, fake)):
                    yield f"{name}.{member}"


if __name__ == "__main__":
    mismatches = list(find_mismatches())
    print(f"TensorRT {tensorrt.__version__} differs in: {', '.join(mismatches) or 'nothing'}")
    sys.exit(bool(mismatches))
