# An example for `drone.launch.py params:=…` and `hrldet … --params …`. docs/ros.md lists every key.
/**:
  ros__parameters:
    classes: [car, van, truck, bus]
    # A camera fixed 10 cm ahead of the body's origin, pitched 45 degrees down. Enter your own
    # mount: an error in these angles shifts every ground position.
    mount_rpy: [0.0, 45.0, 0.0]
    mount_xyz: [0.1, 0.0, 0.0]
    camera_delay: 0.04
