"""The map of a flight: locating its frames, and writing its objects as files and reports."""
