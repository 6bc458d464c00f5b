"""Entry point of `search_node`, which runs one box-search model."""

from hrldet_ros.ros.signals import exit_on_signals


def main() -> None:
    exit_on_signals()
    from hrldet_ros.ros.node import run_node

    run_node("search")


if __name__ == "__main__":
    main()
