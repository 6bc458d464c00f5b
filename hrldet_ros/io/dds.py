"""The Fast DDS profiles for large images, and the variables that select a profile."""

import os
import re
import shutil
from pathlib import Path

PROFILE = Path(__file__).parents[1] / "ros/fastdds.xml"
"""For camera drivers. Fast DDS 2 and 3 both accept it."""
NODE_PROFILES = {version: PROFILE.with_name(f"fastdds{version}_node.xml") for version in (2, 3)}
"""By major version of Fast DDS. They add a heartbeat period, whose element was renamed in 3."""
VARIABLES = ("FASTRTPS_DEFAULT_PROFILES_FILE", "FASTDDS_DEFAULT_PROFILES_FILE")
_MIN_FREE_BYTES = 128 << 20  # A container's default /dev/shm is too small for the profile.


def has_shared_memory_capacity() -> bool:
    return Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > _MIN_FREE_BYTES


def get_loaded_fast_dds_version() -> int | None:
    """Return 2 (Humble, Jazzy) or 3 (Kilted), or None if this process has not loaded Fast DDS."""
    libraries = re.findall(rb"/lib(fastrtps|fastdds)[-.]", Path("/proc/self/maps").read_bytes())
    return {b"fastrtps": 2, b"fastdds": 3}[libraries[0]] if libraries else None


def get_profile_variables(version: int) -> tuple[str, ...]:
    """Return the variables that ROS reads with this version of Fast DDS, the current one first."""
    return VARIABLES[:1] if version == 2 else VARIABLES[::-1]


def get_configured_profiles(version: int) -> dict[str, str]:
    """Return the path in each variable that is set, and that this version reads."""
    names = get_profile_variables(version)
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def select_node_profile(version: int) -> None:
    """Set the environment to load our node profile, unless it loads a profile of the user's."""
    configured = get_configured_profiles(version)
    shipped = {path.resolve() for path in (PROFILE, *NODE_PROFILES.values())}
    if all(Path(path).resolve() in shipped for path in configured.values()):
        for name in configured:
            del os.environ[name]
        os.environ[get_profile_variables(version)[0]] = str(NODE_PROFILES[version])
