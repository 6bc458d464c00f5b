"""One frame's camera: projection between pixels and the ground, with uncertainty."""

from dataclasses import dataclass, field

import numpy as np

from hrldet_ros.common.arrays import Array
from hrldet_ros.config.ground_settings import GroundSettings
from hrldet_ros.geolocation.camera import Intrinsics
from hrldet_ros.geolocation.reference import GeodeticReference
from hrldet_ros.geolocation.terrain import MIN_GRAZING_SINE, FlatTerrain, Terrain
from hrldet_ros.ops import boxes as bx
from hrldet_ros.structures.ground import GroundPositions

_BOX_CENTER_SIGMA = 0.1  # As a fraction of the box's size.
_DEFAULTS = GroundSettings()


@dataclass(frozen=True, eq=False)
class CameraView:
    """A calibrated camera at one exposure, in a local east-north-up frame."""

    intrinsics: Intrinsics
    position: Array
    """(3,) metres."""
    rotation: Array
    """(3, 3) matrix whose columns are the camera's forward, left and up axes."""
    reference: GeodeticReference | None = None
    """None without a global fix."""
    terrain: Terrain = field(default_factory=FlatTerrain)
    position_sigma: float = _DEFAULTS.position_sigma
    """Standard deviation along each horizontal axis, metres."""
    height_sigma: float = _DEFAULTS.height_sigma
    """Metres. The terrain has its own `sigma`."""
    tilt_sigma: float = _DEFAULTS.tilt_sigma
    """About each horizontal axis, degrees."""
    heading_sigma: float = _DEFAULTS.heading_sigma
    """Degrees."""
    motion_covariance: Array = field(default_factory=lambda: np.zeros((6, 6)))
    """(6, 6) further error, from timing and interpolation. Ordered as `pose_covariance`."""
    frame_id: str = _DEFAULTS.map_frame

    @property
    def pose_covariance(self) -> Array:
        """(6, 6) of the translation (metres) and the rotation (radians): east, north, up."""
        angle_sigmas = np.radians([self.tilt_sigma, self.tilt_sigma, self.heading_sigma])
        sigmas = [self.position_sigma, self.position_sigma, self.height_sigma, *angle_sigmas]
        return np.asarray(np.diag(np.square(sigmas)) + self.motion_covariance)

    def compute_directions(self, pixels: Array) -> Array:
        """(N, 3) unit vectors (east, north, up) through (N, 2) `pixels`."""
        return np.asarray(self.intrinsics.compute_rays(pixels) @ self.rotation.T)

    def project_to_ground(self, pixels: Array) -> Array:
        """(N, 3) positions of (N, 2) `pixels`. A row is NaN where its ray misses the terrain."""
        return self.terrain.intersect_rays(self.position, self.compute_directions(pixels))[0]

    def project_to_pixels(self, positions: Array) -> Array:
        """(N, 2) pixels of (N, 3) `positions`, or of (N, 2) ones on the terrain.

        They may lie outside the image, and are NaN behind the camera. Occlusion is not tested.
        """
        if positions.shape[1] == 2:
            positions = np.column_stack([positions, self.terrain.compute_heights(positions)])
        return self.intrinsics.project_rays((positions - self.position) @ self.rotation)

    def locate_boxes(self, boxes: Array) -> GroundPositions:
        """The ground position of the center of each of (N, 4) xyxy `boxes`."""
        directions = self.compute_directions(bx.get_centers(boxes))
        positions, gradients = self.terrain.intersect_rays(self.position, directions)
        offsets = positions - self.position
        # To first order, an error displaces the ray's end, which then moves along the ray back
        # to the terrain's tangent plane.
        normals = np.column_stack([-gradients, np.ones(len(boxes))])
        grazing_limits = -MIN_GRAZING_SINE * np.linalg.norm(offsets, axis=1)
        height_jacobians = offsets / np.minimum((offsets * normals).sum(1), grazing_limits)[:, None]
        translation_jacobians = np.eye(3) - height_jacobians[:, :, None] * normals[:, None]
        rotation_jacobians = translation_jacobians @ np.cross(offsets[:, None], np.eye(3))
        jacobians = np.concatenate([translation_jacobians, rotation_jacobians], axis=2)
        shared = jacobians @ self.pose_covariance @ jacobians.transpose(0, 2, 1)
        shared += self.terrain.sigma**2 * height_jacobians[:, :, None] * height_jacobians[:, None]
        box_angles = _BOX_CENTER_SIGMA * bx.get_sizes(boxes).mean(1) / self.intrinsics.matrix[0, 0]
        independent = rotation_jacobians @ rotation_jacobians.transpose(0, 2, 1)
        independent *= box_angles[:, None, None] ** 2
        geodetic = np.full((len(boxes), 2), np.nan)
        if self.reference:
            geodetic = self.reference.to_geodetic(positions)
        covariances = shared + independent
        return GroundPositions(self.frame_id, positions, covariances, geodetic, independent, self)

    def measure_footprints(self, boxes: Array, positions: Array) -> Array:
        """(N, 2) east and north extent in metres of each box's outline on the horizontal plane
        through its position. A row is 0 if the box reaches the horizon."""
        corners = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 2)
        rays = self.compute_directions(corners).reshape(-1, 4, 3)
        with np.errstate(divide="ignore", invalid="ignore"):
            distances = (positions[:, None, 2:] - self.position[2]) / rays[..., 2:]
        distances[~((distances > 0) & np.isfinite(distances))] = np.nan
        return np.nan_to_num(np.ptp(rays[..., :2] * distances, axis=1))
