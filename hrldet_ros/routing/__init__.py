"""A library of detectors, and the router that picks one of them for each frame."""
