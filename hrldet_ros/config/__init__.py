"""Settings and the schemas of stored files."""
