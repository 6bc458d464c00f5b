"""Ground positions for the frames of one camera, from its telemetry."""

import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.common.errors import HrldetError
from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.geolocation.camera import Intrinsics
from hrldet_ros.geolocation.camera_pose import CameraPoseEstimator, PoseSource
from hrldet_ros.geolocation.conventions import Fix
from hrldet_ros.geolocation.dem import open_dem
from hrldet_ros.geolocation.history import History
from hrldet_ros.geolocation.projection import CameraView
from hrldet_ros.geolocation.reference import GeodeticReference
from hrldet_ros.geolocation.telemetry import Telemetry
from hrldet_ros.geolocation.terrain import create_terrain
from hrldet_ros.geolocation.topics import is_ardupilot_topic
from hrldet_ros.structures.frame import NANOSECONDS_PER_SECOND
from hrldet_ros.structures.ground import GroundPositions

_MAX_FIX_AGE = 5 * NANOSECONDS_PER_SECOND
_MAX_CLOCK_LEAD = 0.5  # Seconds by which a pose's stamp may be later than its receive time.
_RAW_FIX_TIMING_SIGMA = 0.15  # Seconds. ArduPilot stamps a receiver's fix when it publishes it.
_MIN_BASELINE, _MAX_COURSE_ERROR = 30.0, 30.0  # Metres and degrees, for the alignment check.


class Locator:
    def __init__(self, settings: GroundSettings) -> None:
        if settings.dem:  # An unusable file is an error at the start, not in each frame.
            open_dem(settings.dem, settings.dem_unit)
        self.settings, self.telemetry = settings, Telemetry(settings)
        self.pose_estimator = CameraPoseEstimator(settings, self.telemetry)
        self.no_geodetic_reason = ""
        """Why the last located frame has no latitudes and longitudes."""
        self._is_rectified = False
        self._images: History[tuple[int, str]] = History(256)
        self._baseline_start: tuple[object, GeodeticReference] | None = None
        self._course_error = 0.0

    def use_image_topic(self, topic: str) -> None:
        """By ROS's convention, `image_rect` and `image_rect_color` are free of distortion."""
        self._is_rectified = "_rect" in topic.removesuffix("/compressed").rpartition("/")[2]

    def add_image_header(self, stamp: int, frame_id: str, receive_time: int) -> None:
        """`receive_time` is on the same clock as that of `Telemetry.add_message`."""
        self._images.add(stamp, (receive_time, frame_id))

    def is_mounted_in_tf(self, stamp: int) -> bool:
        """Whether tf connects the camera to the vehicle or the map, beyond its driver's frames."""
        frame = self.pose_estimator.find_camera_frame(self._get_header_frames(stamp))
        targets = self.settings.body_frame, self.settings.map_frame
        return any(self.telemetry.transforms.are_connected(frame, target) for target in targets)

    def find_fix(self, stamp: int) -> tuple[int, Fix] | None:
        """The latest valid fix and its stamp, if that is recent enough for `stamp`."""
        entry = self.telemetry.fixes.get_latest(stamp)
        return entry if entry and abs(entry[0] - stamp) <= _MAX_FIX_AGE else None

    def locate_boxes(
        self, boxes: Array, image_size: tuple[int, int], stamp: int
    ) -> GroundPositions:
        """For (N, 4) xyxy `boxes`. Raises, naming the missing input, if none can be located."""
        settings, telemetry = self.settings, self.telemetry
        source = self.pose_estimator.select_source(self._get_header_frames(stamp))
        if not (calibration := telemetry.calibrations.get_latest(stamp)):
            raise HrldetError(telemetry.describe_absence("camera_info"))
        receive_time = None
        if image := self._images.get_latest(stamp):
            receive_time = image[1][0] + stamp - image[0]
            self._check_vehicle_clock(stamp, receive_time)
        exposure = stamp - round(settings.camera_delay * NANOSECONDS_PER_SECOND)
        camera = self.pose_estimator.estimate_camera_motion(source, exposure, receive_time)
        covariance = camera.compute_total_covariance(settings.timing_sigma)
        position_sigma = max(settings.position_sigma, camera.position_sigma)
        try:
            reference, fix = self._create_reference(source, exposure, camera.epoch)
        except HrldetError as error:
            if settings.dem:
                raise HrldetError(f"`dem` needs a latitude and longitude, but {error}") from None
            reference, self.no_geodetic_reason = None, str(error)
        else:
            position_sigma, self.no_geodetic_reason = max(position_sigma, fix.position_sigma), ""
            if is_ardupilot_topic(topic := telemetry.selection.topics.get("fix", "")):
                lag = _RAW_FIX_TIMING_SIGMA * camera.twist[:2] * ("navsat" in topic)
                covariance[:2, :2] += np.outer(lag, lag)
        view = CameraView(
            Intrinsics.from_camera_info(calibration[1], image_size, self._is_rectified),
            camera.position,
            camera.rotation.as_matrix(),
            reference,
            create_terrain(settings, reference),
            position_sigma,
            settings.height_sigma,
            settings.tilt_sigma,
            settings.heading_sigma,
            covariance,
            source.world_frame,
        )
        return view.locate_boxes(boxes)

    def _get_header_frames(self, stamp: int) -> list[str]:
        image, info = self._images.get_latest(stamp), self.telemetry.calibrations.get_latest(stamp)
        return [image[1][1] if image else "", info[1].header.frame_id if info else ""]

    def _check_vehicle_clock(self, stamp: int, receive_time: int) -> None:
        """Latency cannot make a stamp later than its receive time; only a clock offset can."""
        image_lead = (stamp - receive_time) / NANOSECONDS_PER_SECOND
        allowed_lead = max(image_lead, image_lead - self.settings.camera_delay, 0)
        lead = self.telemetry.vehicle_clock.measure_lead(receive_time) - allowed_lead
        if lead > _MAX_CLOCK_LEAD:
            raise HrldetError(
                f"the pose's clock is {lead:.0f} s ahead of the camera's; synchronize the clocks"
            )

    def _create_reference(
        self, source: PoseSource, stamp: int, epoch: int
    ) -> tuple[GeodeticReference, Fix]:
        """From the latest fix and the vehicle's pose at that fix's own stamp."""
        telemetry = self.telemetry
        if not telemetry.fixes:
            raise HrldetError(telemetry.describe_absence("fix"))
        if source.vehicle_frame and source.world_frame != self.settings.map_frame:
            raise HrldetError(  # By REP 105, its heading is arbitrary.
                f"tf has no frame {self.settings.map_frame}; set `map_frame` to "
                f"{source.world_frame} if that is east-north-up"
            )
        problem = f"{telemetry.describe_input('fix')} is stale for the image's stamp"
        for fix_stamp, fix in telemetry.fixes.get_neighbors(stamp, 1):
            if abs(fix_stamp - stamp) > _MAX_FIX_AGE:
                continue
            try:
                vehicle = self.pose_estimator.estimate_vehicle_motion(source, fix_stamp)
            except HrldetError:
                vehicle = None
            if not vehicle or vehicle.epoch != epoch:
                problem = f"{telemetry.describe_input('fix')} has no pose at its stamp"
                continue
            east, north, up = vehicle.position.tolist()
            reference = GeodeticReference(
                fix.latitude,
                fix.longitude,
                (east, north),
                fix.altitude - up if np.isfinite(fix.altitude) else None,
                fix.altitude_datum,
                fix.altitude_sigma or GeodeticReference.altitude_sigma,
                takeoff_point=(0.0, 0.0),
            )
            self._check_alignment(reference, source, epoch)
            return reference, fix
        raise HrldetError(telemetry.describe_rejection("fix") or problem)

    def _check_alignment(
        self, reference: GeodeticReference, source: PoseSource, epoch: int
    ) -> None:
        """Compare the course in the pose's frame with that of the fixes. The x axis of a visual
        odometry or SLAM frame is the initial heading, not east."""
        if not self._baseline_start or self._baseline_start[0] != (source, epoch):
            self._baseline_start = (source, epoch), reference
        start = self._baseline_start[1]
        local = complex(*np.subtract(reference.anchor, start.anchor))
        if abs(local) > _MIN_BASELINE:
            end = start.to_local(np.array([[reference.latitude, reference.longitude]]))[0]
            geodetic = complex(*(end - start.anchor))
            if 0.8 < abs(geodetic / local) < 1.25:  # Otherwise one of them has jumped.
                self._course_error = float(np.angle(geodetic / local, deg=True))
            self._baseline_start = (source, epoch), reference
        if abs(self._course_error) > _MAX_COURSE_ERROR:
            raise HrldetError(
                f"the frame {source.world_frame} is rotated by about "
                f"{round(self._course_error, -1):.0f} degrees against the fixes; expected "
                "east-north-up"
            )
