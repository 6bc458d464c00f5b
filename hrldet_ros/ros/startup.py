"""The interface between launch/drone.launch.py and the processes that it starts.

As a program, it prints the image topics for `bag:=`. The launch file cannot compute them itself,
because `ros2` runs on the system's Python, which lacks this package's libraries.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from hrldet_ros.common.errors import HrldetError


def signal_ready() -> None:
    """Create the file by which the launch file distinguishes a crash from a failed start."""
    if path := os.environ.get("HRLDET_READY_FILE"):
        with suppress(OSError):
            Path(path).touch()


def get_launched_nodes() -> list[str]:
    """Return the names of the nodes that were started together with this process."""
    return os.environ.get("HRLDET_LAUNCHED_NODES", "").split()


def find_image_topics(bag: str, params: str, image: str) -> tuple[str, str]:
    """Return the topic to play, and the one that the nodes would read without an override."""
    from hrldet_ros.config.run_settings import read_params
    from hrldet_ros.io.sources import open_source

    settings = read_params(Path(params) if params else None, image=image or None)
    with open_source(bag, settings.named_image) as source:
        played_topic = "/" + source.topic.lstrip("/") if source.bag else settings.image
    is_compressed = played_topic == f"{settings.image}/compressed"
    return played_topic, played_topic if is_compressed else settings.image


if __name__ == "__main__":
    try:
        print(json.dumps(find_image_topics(*sys.argv[1:])))
    except (HrldetError, OSError) as error:
        sys.exit(str(error))
