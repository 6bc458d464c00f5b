"""A stage on ONNX Runtime's CPU provider."""

import os
from typing import Any

from hrldet_ros.common.arrays import Array
from hrldet_ros.runtime.thread_allocation import ThreadAllocation


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Read at import.
    import onnxruntime

    return onnxruntime


class OnnxStage:
    def __init__(self, graph: bytes, threads: ThreadAllocation) -> None:
        self._graph, self._threads = graph, threads
        self._thread_count, self._session = self._create_session()
        self._input_names = [entry.name for entry in self._session.get_inputs()]

    def __call__(self, *inputs: Array) -> list[Array]:
        if self._thread_count != self._threads.thread_count:  # A session's threads are fixed.
            self._thread_count, self._session = self._create_session()
        return self._session.run(None, dict(zip(self._input_names, inputs, strict=True)))

    def _create_session(self) -> tuple[int, Any]:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self._threads.thread_count
        options.log_severity_level = 3
        # Each session has its own threads, which would spin on while the other stage runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(self._graph, options, ["CPUExecutionProvider"])
        return options.intra_op_num_threads, session
