"""Data types and the `Detector` protocol."""
