"""The base class of the records in other programs' JSON files."""

from pydantic import ConfigDict

from hrldet_ros.config.settings import Settings


class JsonRecord(Settings):
    model_config = ConfigDict(extra="ignore", str_strip_whitespace=True, str_min_length=1)
