"""`hrldet doctor` and `hrldet bench`."""
