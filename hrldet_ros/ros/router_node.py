"""Entry point of `router_node`, which selects a detector from a library for each frame."""

from hrldet_ros.ros.signals import exit_on_signals


def main() -> None:
    exit_on_signals()
    from hrldet_ros.ros.node import run_node

    run_node("router")


if __name__ == "__main__":
    main()
