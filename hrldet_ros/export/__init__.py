"""`hrldet export`."""
