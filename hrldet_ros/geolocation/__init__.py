"""Ground positions and maps: telemetry, camera projection and terrain."""
