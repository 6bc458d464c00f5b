"""The fields of the messages that are not part of ROS 2 itself."""

VISION_MSGS = {
    "Point2D": "float64 x\nfloat64 y",
    "Pose2D": "vision_msgs/Point2D position\nfloat64 theta",
    "BoundingBox2D": "vision_msgs/Pose2D center\nfloat64 size_x\nfloat64 size_y",
    "ObjectHypothesis": "string class_id\nfloat64 score",
    "ObjectHypothesisWithPose": (
        "ObjectHypothesis hypothesis\ngeometry_msgs/PoseWithCovariance pose"
    ),
    "Detection2D": (
        "std_msgs/Header header\nObjectHypothesisWithPose[] results\nBoundingBox2D bbox\nstring id"
    ),
    "Detection2DArray": "std_msgs/Header header\nDetection2D[] detections",
    "BoundingBox3D": "geometry_msgs/Pose center\ngeometry_msgs/Vector3 size",
    "Detection3D": (
        "std_msgs/Header header\nObjectHypothesisWithPose[] results\nBoundingBox3D bbox\nstring id"
    ),
    "Detection3DArray": "std_msgs/Header header\nDetection3D[] detections",
    "VisionClass": "uint16 class_id\nstring class_name",
    "LabelInfo": "std_msgs/Header header\nVisionClass[] class_map\nfloat32 threshold",
    "VisionInfo": (
        "std_msgs/Header header\nstring method\nstring database_location\nint32 database_version"
    ),
}
"""The part of vision_msgs 4.1 that we use. It is the same on Humble and Jazzy."""

TF2_MSGS = {"TFMessage": "geometry_msgs/TransformStamped[] transforms"}
"""tf2_msgs is part of ROS 2, but no ROS wheel contains it."""

PX4_MSGS = {
    "VehicleOdometry": """
        uint64 timestamp
        uint64 timestamp_sample
        uint8 pose_frame
        float32[3] position
        float32[4] q
        uint8 velocity_frame
        float32[3] velocity
        float32[3] angular_velocity
        float32[3] position_variance
        float32[3] orientation_variance
        float32[3] velocity_variance
        uint8 reset_counter
        int8 quality
    """,
}
"""The same in PX4 1.14 to 1.18."""

_GLOBAL_POSITION = """
    uint64 timestamp
    uint64 timestamp_sample
    float64 lat
    float64 lon
    float32 alt
    float32 alt_ellipsoid
    {}
    float32 eph
    float32 epv
    float32 terrain_alt
    bool terrain_alt_valid
    bool dead_reckoning
"""
_GIMBAL_STATUS = """
    {}
    uint8 target_system
    uint8 target_component
    {}
    float32 angular_velocity_x
    float32 angular_velocity_y
    float32 angular_velocity_z
    uint32 failure_flags
"""
_PX4_GIMBAL_STATUS = _GIMBAL_STATUS.format("uint64 timestamp", "uint16 device_flags\nfloat32[4] q")
_SEPARATOR = "=" * 80 + "\n"

TELEMETRY_LAYOUTS = {
    "px4_msgs/msg/VehicleGlobalPosition": (
        _GLOBAL_POSITION.format(  # PX4 1.16 to 1.18.
            "bool lat_lon_valid\nbool alt_valid\nfloat32 delta_alt\nfloat32 delta_terrain\n"
            "uint8 lat_lon_reset_counter\nuint8 alt_reset_counter\nuint8 terrain_reset_counter"
        ),
        _GLOBAL_POSITION.format(  # PX4 1.14 and 1.15.
            "float32 delta_alt\nuint8 lat_lon_reset_counter\nuint8 alt_reset_counter"
        ),
    ),
    "px4_msgs/msg/GimbalDeviceAttitudeStatus": (
        _PX4_GIMBAL_STATUS  # PX4 1.16 to 1.18.
        + "float32 delta_yaw\nfloat32 delta_yaw_velocity\n"
        + "uint8 gimbal_device_id\nbool received_from_mavlink",
        _PX4_GIMBAL_STATUS + "bool received_from_mavlink",  # PX4 1.14 and 1.15.
    ),
    "geographic_msgs/msg/GeoPoseStamped": (
        "std_msgs/Header header\nGeoPose pose\n"
        f"{_SEPARATOR}MSG: geographic_msgs/GeoPose\n"
        "GeoPoint position\ngeometry_msgs/Quaternion orientation\n"
        f"{_SEPARATOR}MSG: geographic_msgs/GeoPoint\n"
        "float64 latitude\nfloat64 longitude\nfloat64 altitude",
    ),
    "mavros_msgs/msg/GimbalDeviceAttitudeStatus": (
        _GIMBAL_STATUS.format("std_msgs/Header header", "uint16 flags\ngeometry_msgs/Quaternion q"),
    ),
}
"""Released layouts by type, for bags without definitions. Their serialized sizes all differ."""
