"""Typed settings, whose errors name the source, the key and the nearest valid one."""

import difflib
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from hrldet_ros.common.errors import HrldetError

S = TypeVar("S", bound="Settings")


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @classmethod
    def parse(cls: type[S], values: Any, source: object) -> S:
        """Validate `values`; `source` says where they came from."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = "; ".join(
                cls._describe_problem(problem) for problem in _sort_problems(error)[:3]
            )
            raise HrldetError(f"{source}: {problems}") from None

    def with_changes(self: S, source: object, **values: Any) -> S:
        """A validated copy in which the `values` that are not None replace the present ones."""
        changes = {name: value for name, value in values.items() if value is not None}
        return self.parse(self.model_dump(exclude_unset=True) | changes, source)

    @classmethod
    def _describe_problem(cls, problem: Mapping[str, Any]) -> str:
        key = ".".join(map(str, problem["loc"])) or "top level"
        if problem["type"] == "missing":
            return f"{key} is missing"
        if problem["type"] == "union_tag_invalid":
            context = problem["ctx"]
            return f"{key}: found {context['tag']!r:.60}, expected {context['expected_tags']}"
        if problem["type"] == "value_error":
            return str(problem["ctx"]["error"])
        if problem["type"] != "extra_forbidden":
            return f"{key}: {problem['msg']}, found {reprlib.repr(problem['input'])}"
        schema = cls.model_json_schema()
        parts = [schema, *schema.get("$defs", {}).values()]
        known = [name for part in parts for name in part.get("properties", ())]
        return describe_unknown_key(key, known, str(problem["loc"][-1]))


def describe_unknown_key(key: str, known: Iterable[str], last_part: str = "") -> str:
    (nearest,) = difflib.get_close_matches((last_part or key)[:100], known, 1, 0)
    return f"unknown key {key:.200}; the nearest valid one is {nearest}"


def _sort_problems(error: ValidationError) -> list[Any]:
    """Unknown keys first: a misspelled key is the cause of a missing one."""
    return sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
