"""Labeled data sets, one reader per format. `formats.read_dataset` selects the reader."""
