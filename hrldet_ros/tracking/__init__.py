"""Track IDs and camera motion between frames."""
