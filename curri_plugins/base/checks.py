"""Holding a setting to its annotation, with pydantic."""

import functools
import inspect
import math
import re
import types
import typing
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from curri_plugins.base.errors import CurriError, suggest
from curri_plugins.base.limits import MAX_RESPONSES

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Several = Annotated[int, Field(ge=2)]
GroupSize = Annotated[int, Field(ge=2, le=MAX_RESPONSES)]
Number = Annotated[float, Field(ge=-math.inf)]
Finite = Annotated[float, Field(ge=-1e12, le=1e12)]
Positive = Annotated[float, Field(gt=0)]
Moderate = Annotated[float, Field(gt=0, le=1e6)]
NotNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
Scale = Annotated[float, Field(gt=0, le=1e12)] | Literal["auto"] | None
Per = Literal["token", "sequence"]

Checked = TypeVar("Checked", bound=Callable[..., Any])


def checked(function: Checked) -> Checked:
    """Refuse an argument whose annotation has bounds or choices, or is `bool`, and which does not fit it.

    On a dataclass, that holds for its fields.
    """
    if isinstance(function, type):
        function.__init__ = checked(function.__init__)  # type: ignore[misc]
        return function
    parameters = (signature := inspect.signature(function)).parameters
    kinds = {name: each.annotation for name, each in parameters.items() if _is_constrained(each.annotation)}

    @functools.wraps(function)
    def with_checks(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind_partial(*args, **kwargs)
        for name in (name for name in kinds if name in bound.arguments):
            bound.arguments[name] = _without_numpy(bound.arguments[name])
            check(name, bound.arguments[name], kinds[name])
        return function(*bound.args, **bound.kwargs)

    return typing.cast(Checked, with_checks)


def check(setting: str, value: Any, kind: Any) -> None:
    if typing.get_origin(kind) is Literal:
        check_choice(setting, value, typing.get_args(kind))
        return
    try:
        _validator(kind).validate_python(
            _without_numpy(tuple(value) if isinstance(value, tuple) else value), strict=True
        )
    except ValidationError as error:
        wanted = dict.fromkeys(re.sub(r"^\w+ should | after validation", "", each["msg"]) for each in error.errors())
        raise CurriError(f"{setting}={value!r} must {', or '.join(wanted)}.") from None


def check_choice(setting: str, value: Any, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise CurriError(f"{setting}={value!r} is not known. {suggest(value, choices)}")


def _without_numpy(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _is_constrained(kind: Any) -> bool:
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return any(map(_is_constrained, typing.get_args(kind)))
    return kind is bool or typing.get_origin(kind) in (Annotated, Literal)


_validator = functools.cache(TypeAdapter)
