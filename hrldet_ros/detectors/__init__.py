"""Implementations of `Detector`."""
