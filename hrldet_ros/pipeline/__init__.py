"""What the nodes, the CLI and replay all run: a loaded detector, and one camera's stream."""
