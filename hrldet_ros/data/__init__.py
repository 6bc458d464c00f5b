"""Data set readers and synthetic data."""
