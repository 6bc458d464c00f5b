"""The files that commands write: what each may replace, and how it is written whole."""
