"""Reading and writing: images, video, bags, ROS messages and drone metadata."""
