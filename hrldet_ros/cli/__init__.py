"""The `hrldet` command: arguments in, text out. Commands import late, so that help is quick."""
