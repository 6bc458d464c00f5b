"""The camera's mount, the telemetry's topics, the terrain and their uncertainties."""

from typing import Literal

from pydantic import Field, model_validator

from hrldet_ros.config.settings import Settings


class GroundSettings(Settings):
    mount_rpy: tuple[float, ...] = ()
    """Roll, pitch and yaw of the camera in degrees, from looking ahead along the body (x forward,
    y left, z up) or along its gimbal. `[0, 90, 0]` looks straight down. Without this and `gimbal`,
    the mount comes from tf."""
    mount_xyz: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """The camera's position on the body in metres: forward, left, up. Unused with a tf mount."""
    gimbal: str = ""
    """Topic of the gimbal's orientation: QuaternionStamped, or MAVROS' or PX4's
    GimbalDeviceAttitudeStatus."""
    gimbal_frame: Literal[
        "", "body_flu", "body_frd", "heading_flu", "heading_frd", "enu", "ned"
    ] = ""
    """The reference frame of a QuaternionStamped: the tilting body, the level heading, or the
    earth. The flags of a GimbalDeviceAttitudeStatus take precedence."""
    pose: str = ""
    """Topic of the vehicle's pose: PoseStamped or Odometry in ENU, or PX4's VehicleOdometry.
    Empty uses tf, or the default topic of MAVROS, PX4 or ArduPilot."""
    fix: str = ""
    """Topic of the global fix: NavSatFix, GeoPoseStamped or PX4's VehicleGlobalPosition. Empty
    uses the autopilot's default topic, if it exists."""
    camera_info: str = ""
    """Topic of the calibration. Empty uses `camera_info` beside the image topic."""
    tf: str = "/tf"
    """Topic of the transforms. The static ones are on `<tf>_static`. Empty disables tf."""
    map_frame: str = "map"
    """The east-north-up frame in tf, and the positions' frame for a pose that names none."""
    body_frame: str = "base_link"
    """The vehicle's frame in tf: x forward, y left, z up."""
    camera_frame: str = ""
    """The camera's frame in tf. Empty uses the image's `frame_id`."""
    camera_axes: Literal["", "optical", "body"] = ""
    """The axes of that frame: `optical` looks along z, `body` along x. Empty is `optical`, except
    that a frame named `…_link` needs a value or an optical child frame."""
    ground_height: float = Field(default=0.0, ge=-1e4, le=1e4)
    """Height of the flat ground in the pose's frame, or with `dem` of the takeoff point, metres."""
    dem: str = ""
    """Path of a GeoTIFF elevation model that replaces the flat ground."""
    dem_datum: Literal["auto", "takeoff", "geoid", "ellipsoid"] = "auto"
    """How DEM heights relate to the vehicle's. `takeoff` aligns them at the takeoff point. `geoid`
    and `ellipsoid` name the DEM's datum and use the fix's altitude. `auto` prefers `takeoff`."""
    dem_unit: Literal["", "metre", "foot"] = ""
    """Unit of the DEM's heights. Empty uses the file's."""
    takeoff_point: tuple[float, ...] = ()
    """Latitude and longitude of the takeoff point. Empty is the origin of the pose's frame."""
    geoid_height: float = Field(default=0.0, ge=-110, le=110)
    """Height of the geoid above the WGS 84 ellipsoid at the site, metres. Required if the DEM and
    the fix use different datums. 0 is unset."""
    camera_delay: float = Field(default=0.0, ge=-5, le=5)
    """Seconds from the exposure to the image's stamp."""
    max_pose_age: float = Field(default=0.3, gt=0, le=10)
    """A frame further than this from any pose gets no positions. Seconds. A slow topic is allowed
    1.5 of its periods, up to 3 s."""
    tilt_sigma: float = Field(default=1.0, ge=0, le=90)
    """Standard deviation of the camera's roll and pitch, degrees."""
    heading_sigma: float = Field(default=3.0, ge=0, le=180)
    """Standard deviation of its heading, degrees."""
    position_sigma: float = Field(default=1.0, ge=0, le=1e3)
    """Standard deviation of the vehicle's position along each horizontal axis, metres. A larger
    value in the pose or the fix replaces it."""
    height_sigma: float = Field(default=2.0, ge=0, le=1e3)
    """Standard deviation of its height in the pose's frame, metres."""
    terrain_sigma: float = Field(default=3.0, ge=0, le=1e3)
    """Standard deviation of the terrain's height from the flat ground, metres."""
    dem_sigma: float = Field(default=1.0, ge=0, le=1e3)
    """Standard deviation of the DEM's heights, metres. It replaces `terrain_sigma`."""
    timing_sigma: float = Field(default=0.02, ge=0, le=5)
    """Standard deviation of the image's stamp, seconds."""

    @property
    def has_mount(self) -> bool:
        """Without it, only tf can give the camera's orientation. None is assumed."""
        return bool(self.mount_rpy or self.gimbal)

    @property
    def requests_positions(self) -> bool:
        """Whether these settings request positions, so that a missing input is an error."""
        return self.has_mount or bool(self.camera_frame or self.camera_axes or self.dem)

    @model_validator(mode="after")
    def _check_vectors(self) -> "GroundSettings":
        if len(self.mount_rpy) not in (0, 3):
            raise ValueError("mount_rpy takes three angles: roll, pitch and yaw")
        point = self.takeoff_point
        if point and not (len(point) == 2 and abs(point[0]) <= 90 and abs(point[1]) <= 180):
            raise ValueError(f"takeoff_point is {list(point)}; expected a latitude and a longitude")
        return self
