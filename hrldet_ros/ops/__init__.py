"""Box and image operations. Nothing here imports torch."""
