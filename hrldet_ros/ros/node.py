"""The lifecycle node behind `search_node` and `router_node`."""

import gc
import sys
import time
from contextlib import closing, suppress

from diagnostic_msgs.msg import DiagnosticStatus
from lifecycle_msgs.srv import ChangeState
from rcl_interfaces.msg import SetParametersResult
from rclpy.exceptions import NameValidationException, ParameterException
from rclpy.executors import SingleThreadedExecutor
from rclpy.lifecycle import LifecycleNode, LifecycleState, TransitionCallbackReturn
from rclpy.parameter import Parameter

from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.library import DEFAULT_LIBRARY
from hrldet_ros.config.run_settings import DYNAMIC_PARAMETERS, RunSettings
from hrldet_ros.geolocation.dem import open_dem
from hrldet_ros.pipeline.loading import load_from_settings
from hrldet_ros.ros import parameters
from hrldet_ros.ros.context import open_ros_context
from hrldet_ros.ros.diagnostics import DiagnosticsPublisher
from hrldet_ros.ros.health import HealthReport
from hrldet_ros.ros.outputs import NodePublishers
from hrldet_ros.ros.startup import signal_ready
from hrldet_ros.ros.worker import Worker, create_steady_clock
from hrldet_ros.runtime.thread_allocation import ThreadAllocation
from hrldet_ros.structures.detections import Detector, find_label_indices

_SUCCESS, _FAILURE = TransitionCallbackReturn.SUCCESS, TransitionCallbackReturn.FAILURE
_DIAGNOSTICS_PERIOD_SECONDS, _EXIT_DELAY_SECONDS = 1.0, 3.0


class DetectorNode(LifecycleNode):
    """Configuring loads the detector and creates the publishers; activating starts a `Worker`."""

    def __init__(self, role: str) -> None:
        """`role` is `search` or `router`."""
        super().__init__(f"{role}_node")
        self._role, self._threads = role, ThreadAllocation()
        self._detector: Detector | None = None
        self._camera_publishers: dict[str, NodePublishers] = {}
        self._worker: Worker | None = None
        self._error_message = ""
        parameters.declare_parameters(self)
        self.add_on_set_parameters_callback(self._apply_parameters)
        self._diagnostics = DiagnosticsPublisher(self)
        clock = create_steady_clock()
        self.create_timer(_DIAGNOSTICS_PERIOD_SECONDS, self._publish_diagnostics, clock=clock)
        self._change_state = self._service_change_state.callback
        self._service_change_state.callback = self._change_state_if_valid

    def start_and_spin(self) -> None:
        """Configure and activate if `autostart` is set, then spin. Raises on a fatal error."""
        executor = SingleThreadedExecutor()
        executor.add_node(self)
        autostart = parameters.read_settings(self).autostart
        if not autostart or self.trigger_configure() == _SUCCESS == self.trigger_activate():
            signal_ready()
            while not (self._worker and self._worker.fatal_error):
                executor.spin_once()
            self._error_message = self._worker.fatal_error
            self._close_worker()
        deadline = time.monotonic() + _EXIT_DELAY_SECONDS  # Publish the error on /diagnostics.
        while time.monotonic() < deadline:
            executor.spin_once(0.1)
        raise HrldetError(self._error_message)

    def close(self) -> None:
        self._close_worker()
        self.on_cleanup(None)
        self.destroy_node()

    def on_configure(self, state: LifecycleState) -> TransitionCallbackReturn:
        try:
            settings = parameters.read_settings(self)
            cameras = parameters.read_camera_settings(self)
            for camera in cameras.values():
                if camera.dem:
                    open_dem(camera.dem, camera.dem_unit)
            library = (settings.library or DEFAULT_LIBRARY) if self._role == "router" else ""
            self._threads = ThreadAllocation(settings.threads)
            settings = settings.with_changes("parameters", library=library)
            detector = load_from_settings(settings, self._threads, is_live=True)
            find_label_indices(settings.classes, detector.labels)
        except Exception as error:  # rclpy would discard it.
            self._error_message = str(error) or repr(error)
            return _FAILURE
        self._detector, self._error_message = detector, ""
        for name in cameras:
            self._camera_publishers[name] = NodePublishers(self, self._role, name)
            self._camera_publishers[name].publish_info(detector, settings.conf)
        return _SUCCESS

    def on_activate(self, state: LifecycleState) -> TransitionCallbackReturn:
        assert self._detector
        detector, cameras = self._detector, parameters.read_camera_settings(self)
        try:
            self._worker = Worker(self, detector, cameras, self._camera_publishers, self._threads)
        except (NameValidationException, RuntimeError) as error:
            self._error_message = f"a topic name is not valid: {error}"
            return _FAILURE
        topics = ", ".join(settings.image for settings in cameras.values())
        self.get_logger().info(f"{detector.name} on {detector.runtime} is ready for {topics}")
        return _SUCCESS

    def on_deactivate(self, state: LifecycleState | None) -> TransitionCallbackReturn:
        """Wait for the current frame, which would otherwise publish later and keep the model."""
        if self._worker and not self._worker.finish_frame():
            return _FAILURE
        self._close_worker()
        return _SUCCESS

    def on_cleanup(self, state: LifecycleState | None) -> TransitionCallbackReturn:
        if self.on_deactivate(state) != _SUCCESS:
            return _FAILURE
        while self._camera_publishers:
            self._camera_publishers.popitem()[1].close()
        self._detector = None
        gc.collect()  # Callbacks form reference cycles, which would keep the model and its threads.
        return _SUCCESS

    on_shutdown = on_error = on_cleanup

    def _close_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    def _change_state_if_valid(
        self, request: ChangeState.Request, response: ChangeState.Response
    ) -> ChangeState.Response:
        """rclpy up to Jazzy raises out of the executor for an id that is invalid in this state."""
        labels_by_id = {entry[0]: entry[1] for entry in self._state_machine.available_transitions}
        label, transition_id = request.transition.label, request.transition.id
        if label in labels_by_id.values() if label else transition_id in labels_by_id:
            return self._change_state(request, response)
        self.get_logger().warning(
            f"refused the transition {label or transition_id!r} in the state "
            f"{self._state_machine.current_state[1]}; the valid ones are {labels_by_id}"
        )
        response.success = False
        return response

    def _apply_parameters(self, changes: list[Parameter]) -> SetParametersResult:
        try:
            for change in changes:
                if change.value is None and change.name in RunSettings.model_fields:
                    raise HrldetError(f"{change.name} cannot be deleted; set its default instead")
            settings = parameters.read_settings(self, changes)
            if self._detector:
                for change in changes:
                    name = change.name
                    is_static = parameters.is_setting(name) and name not in DYNAMIC_PARAMETERS
                    if is_static and change.value != self.get_parameter(name).value:
                        raise HrldetError(f"{name} can change only while the node is unconfigured")
                find_label_indices(settings.classes, self._detector.labels)
                for publishers in self._camera_publishers.values():
                    publishers.publish_info(self._detector, settings.conf)
        except HrldetError as error:
            return SetParametersResult(successful=False, reason=str(error))
        if self._worker:
            for name, camera_settings in parameters.read_camera_settings(self, changes).items():
                self._worker.channels[name].stream.settings = camera_settings
        return SetParametersResult(successful=True)

    def _publish_diagnostics(self) -> None:
        if self._worker:
            reports = self._worker.create_reports()
        elif self._error_message:
            reports = {"": HealthReport(DiagnosticStatus.ERROR, self._error_message, {})}
        else:
            state_label = self._state_machine.current_state[1]
            reports = {"": HealthReport(DiagnosticStatus.WARN, state_label, {})}
        self._diagnostics.publish_reports(reports)


def run_node(role: str) -> None:
    """Spin a node until SIGINT or SIGTERM."""
    try:
        with suppress(KeyboardInterrupt), open_ros_context(), closing(DetectorNode(role)) as node:
            node.start_and_spin()
    except (HrldetError, ParameterException) as error:
        sys.exit(f"{role}_node: {error}")
