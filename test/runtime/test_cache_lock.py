"""The lock that lets only one process export a model."""

import threading

from hrldet_ros.runtime.cache import ArtifactCache


def test_the_second_holder_finds_the_first_ones_artifact(tmp_path, monkeypatch):
    monkeypatch.setenv("HRLDET_CACHE", str(tmp_path))
    first, second = (ArtifactCache("model", b"key") for _ in range(2))
    found_paths = []

    def find_artifact():
        with second.hold_lock():
            found_paths.append(second.find_artifact("survey.onnx"))

    with first.hold_lock():
        (thread := threading.Thread(target=find_artifact)).start()
        thread.join(0.2)
        first.store_artifact("survey.onnx", b"graph")
    thread.join()
    assert [path.read_bytes() for path in found_paths] == [b"graph"]
