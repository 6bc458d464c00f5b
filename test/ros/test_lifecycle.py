"""Invalid requests to a node's services, and transitions during a frame."""

import numpy as np
import pytest

pytest.importorskip("rclpy")
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import GetState
from ros_harness import SMALL_SEARCH, FakeCamera

VALID_IDS = {"unconfigured": {1, 5}, "inactive": {2, 3, 6}, "active": {4, 7}, "finalized": set()}
NEXT_TRANSITIONS = {"unconfigured": "configure", "inactive": "activate", "active": "shutdown"}


def test_invalid_transition_fails_and_keeps_the_state(harness, tmp_path, monkeypatch):
    monkeypatch.setenv("HRLDET_READY_FILE", str(tmp_path / "ready"))
    process = harness.start_node(autostart=False, **SMALL_SEARCH)
    for state, valid_ids in VALID_IDS.items():
        for transition_id in {*range(12), 20, 30, 60, 97, 98, 99, 255} - valid_ids:
            assert not harness.change_state(transition_id=transition_id), (state, transition_id)
        for label in ("unknown", "transition_success"):
            assert not harness.change_state(label, transition_id=1), (state, label)
        response = harness.call_service(GetState, "get_state", GetState.Request())
        assert response.current_state.label == state
        if state in NEXT_TRANSITIONS:
            assert harness.change_state(NEXT_TRANSITIONS[state])
    harness.wait_for_diagnostic("finalized")
    assert process.poll() is None
    assert (tmp_path / "ready").exists()


def test_parameter_cannot_be_deleted_or_given_another_type(harness):
    harness.start_node(autostart=False, **SMALL_SEARCH)
    assert "cannot be deleted" in harness.set_parameter("conf", None).reason
    for name, value in (("conf", [0.5]), ("classes", [1.5]), ("model", 7), ("missing", 1)):
        assert not harness.set_parameter(name, value).successful
    assert harness.change_state(transition_id=Transition.TRANSITION_CONFIGURE)


def test_transition_waits_for_the_current_frame(harness, tmp_path):
    marker_path = tmp_path / "frame_finished"
    prelude = f"""
import sys, time, hrldet_ros.pipeline.stream as stream, hrldet_ros.ros.worker as worker
worker._SLOW_FRAME_SECONDS = 0.1
def delay_frame(image, *_):
    if len(image) == 13:
        print("slow frame", file=sys.stderr, flush=True)
        time.sleep(1)
        open({str(marker_path)!r}, "w").close()
stream.check_frame = delay_frame
"""
    process = harness.start_node(prelude=prelude, **SMALL_SEARCH)
    camera, image = FakeCamera(harness), np.zeros((64, 64, 3), np.uint8)
    for transition in ("deactivate", "shutdown"):
        camera.publish_and_wait(image)
        camera.publish_frame(image[:13])
        assert b"slow frame\n" in process.stderr
        assert harness.change_state(transition)
        assert marker_path.exists(), transition
        marker_path.unlink()
        assert harness.change_state("activate") == (transition == "deactivate")
