"""The nodes, the player and the demo: the only modules that import rclpy."""
