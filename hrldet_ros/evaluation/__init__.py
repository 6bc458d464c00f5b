"""Metrics and reports for a detector on a dataset, a bag or a video."""
