"""HRL-Det: survey, zoom, glimpses and box search."""
