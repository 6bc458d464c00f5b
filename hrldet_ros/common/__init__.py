"""Errors, files and concurrency."""
