"""The detection thread of an active node. The executor receives frames and queues them for it."""

import threading
import time
from collections.abc import Mapping

from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.clock import Clock, ClockType
from rclpy.node import Node

from hrldet_ros.common.latest_value_queue import LatestValueQueue
from hrldet_ros.config.run_settings import RunSettings
from hrldet_ros.pipeline.stream import Stream
from hrldet_ros.ros.channel import CameraChannel
from hrldet_ros.ros.health import HealthReport
from hrldet_ros.ros.outputs import NodePublishers
from hrldet_ros.ros.sharing import ReceivedFrame
from hrldet_ros.runtime.thread_allocation import ThreadAllocation
from hrldet_ros.structures.detections import Detector

_POLL_SECONDS = 0.1
_SLOW_FRAME_SECONDS, _FRAME_TIMEOUT_SECONDS = 5.0, 120.0


def create_steady_clock() -> Clock:
    """Return a clock for timers that must run while simulated time is paused."""
    return Clock(clock_type=ClockType.STEADY_TIME)


class Worker:
    """Runs from construction until `close`. Its cameras share the detector in round-robin order."""

    def __init__(
        self,
        node: Node,
        detector: Detector,
        cameras: Mapping[str, RunSettings],
        publishers: Mapping[str, NodePublishers],
        threads: ThreadAllocation,
    ) -> None:
        self.fatal_error = ""
        """An error that requires a process restart, or an empty string."""
        self._node, self._threads = node, threads
        self._queue: LatestValueQueue[ReceivedFrame] = LatestValueQueue()
        self.channels: dict[str, CameraChannel] = {}
        for name, settings in cameras.items():
            stream = Stream(detector, settings)
            self.channels[name] = CameraChannel(
                node, name, settings.image, stream, publishers[name], self._enqueue_frame
            )
        self._frame_start_time: float | None = None
        self._poll_count = 0
        clock = create_steady_clock()
        self._timer = node.create_timer(_POLL_SECONDS, self._poll_graph, clock=clock)
        self._thread = threading.Thread(target=self._process_frames, name="detector", daemon=True)
        self._thread.start()

    def finish_frame(self) -> bool:
        """Accept no more frames, and wait for the current one. Return False on a timeout."""
        self._queue.close()
        self._thread.join(max(0.0, _FRAME_TIMEOUT_SECONDS - self._get_busy_seconds()))
        if self._thread.is_alive():
            self._record_timeout()
        return not self._thread.is_alive()

    def close(self) -> None:
        """A frame that is still running after a short timeout is abandoned."""
        self._queue.close()
        self._thread.join(_SLOW_FRAME_SECONDS)
        self._node.destroy_timer(self._timer)
        for channel in self.channels.values():
            channel.close()

    def create_reports(self) -> dict[str, HealthReport]:
        reports = {}
        for name, channel in self.channels.items():
            level, text, values = channel.create_report(self._queue.dropped_count[name])
            if (seconds := self._get_busy_seconds()) > _SLOW_FRAME_SECONDS:
                level, text = DiagnosticStatus.ERROR, f"one frame has taken {seconds:.0f} s so far"
            values["threads"] = self._threads.thread_count
            reports[name] = HealthReport(level, text, values)
        return reports

    def _get_busy_seconds(self) -> float:
        start_time = self._frame_start_time
        return 0.0 if start_time is None else time.monotonic() - start_time

    def _enqueue_frame(self, frame: ReceivedFrame) -> None:
        self._queue.put(frame, frame.camera_name)

    def _poll_graph(self) -> None:
        is_full_poll = self._poll_count % 5 == 0  # A full poll reads most of the ROS graph.
        self._poll_count += 1
        for channel in self.channels.values():
            channel.update_subscriptions(is_full_poll)
        if is_full_poll:
            is_shared = any(c.competes_with_other_node for c in self.channels.values())
            self._threads.process_count = 1 + is_shared
        if self._get_busy_seconds() > _FRAME_TIMEOUT_SECONDS:
            self._record_timeout()

    def _record_timeout(self) -> None:
        self.fatal_error = f"the detector has not returned for {_FRAME_TIMEOUT_SECONDS:.0f} s"

    def _process_frames(self) -> None:
        for frame in self._queue:
            if self._queue.is_closed:
                break
            self._frame_start_time = time.monotonic()
            error = self.channels[frame.camera_name].process_frame(frame)
            self._frame_start_time = None
            if "CUDA error" in str(error):  # Every later CUDA call in this process would fail.
                self.fatal_error = str(error)
