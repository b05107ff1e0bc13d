"""JSON for the frozen types that are stored."""

from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

Stored = TypeVar("Stored")


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def to_json(value: object) -> str:
    kind: Any = type(value)
    return _adapter(kind).dump_json(value).decode()


def from_json(kind: type[Stored], text: str | bytes) -> Stored:
    key: Any = kind
    return _adapter(key).validate_json(text)
