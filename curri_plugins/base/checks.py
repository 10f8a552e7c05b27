"""Declares settings as dataclass fields, and validates their values with pydantic."""

import argparse
import dataclasses
import functools
import inspect
import math
import re
import types
import typing
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Concatenate, Literal, ParamSpec, TypeVar, overload

from pydantic import Field, TypeAdapter, ValidationError

from curri_plugins.base.errors import CurriError, suggest
from curri_plugins.base.limits import MAX_RESPONSES

# Annotations with bounds or choices, which `checked` and `check` enforce.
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

_validator = functools.cache(TypeAdapter)

Arguments = ParamSpec("Arguments")
Init = Callable[..., None]


def checked(function: Checked) -> Checked:
    """Decorate a function so that it validates its arguments against their annotations.

    Only annotations that have bounds or choices, or are `bool`, are checked. On a dataclass, the fields are checked.
    """
    if isinstance(function, type):
        function.__init__ = checked(function.__init__)  # type: ignore[misc]
        return function
    signature = inspect.signature(function)
    parameters = signature.parameters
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
    """Raise an error that names `setting` if `value` does not fit the annotation `kind`."""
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


def setting(default: Any, help: str, flag: str | bool = True) -> Any:
    """Declare a dataclass field as a setting, with its help text.

    `flag` is the setting's name in commands and configuration files. True uses the field's name, and False gives it no
    flag.
    """
    return dataclasses.field(default=default, metadata={"help": help, "flag": flag})


def flags_of(settings: Any) -> dict[str, dataclasses.Field[Any]]:
    """Return the fields of `settings` by flag name. A switch that is on by default gets a `no_` flag."""
    flags = {}
    for field in dataclasses.fields(settings):
        if flag := field.metadata.get("flag"):
            name = field.name if flag is True else flag
            flags[f"no_{name}" if field.default is True else name] = field
    return flags


def arguments_for(settings: Any, options: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments for `settings` that the parsed flags in `options` give."""
    given = ((field, getattr(options, flag)) for flag, field in flags_of(settings).items() if flag in options)
    return {field.name: not value if field.default is True else value for field, value in given}


@overload
def takes(settings: Callable[Arguments, Any]) -> Callable[[Init], Callable[Concatenate[Any, Arguments], None]]: ...
@overload
def takes(settings: Any, options: str) -> Callable[[Init], Init]: ...
def takes(settings: Any, options: str | None = None) -> Any:
    """Decorate `__init__(self, settings)` so that it takes the fields of `settings` as its arguments.

    The docstring is generated from the fields' help. If `options` is given, any other keyword arguments are passed on
    to `__init__`, and `options` is their help text.
    """
    fields = {field.name: field.metadata["help"] for field in dataclasses.fields(settings)}

    def decorate(init: Init) -> Init:
        def with_fields(self: Any, *args: Any, **kwargs: Any) -> None:
            others = {name: kwargs.pop(name) for name in [*kwargs] if options and name not in fields}
            init(self, settings(*args, **kwargs), **others)

        this, _, *rest = inspect.signature(init).parameters.values()
        signature = inspect.Signature([this, *inspect.signature(settings).parameters.values(), *rest])
        described = fields | ({"**options": options} if options else {})
        with_fields.__doc__ = "Args:" + "".join(f"\n    {name}: {text}." for name, text in described.items())
        vars(with_fields)["__signature__"] = signature
        return with_fields

    return decorate


def _without_numpy(value: Any) -> Any:
    """Convert NumPy scalars and arrays to plain Python values, also inside lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _is_constrained(kind: Any) -> bool:
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return any(map(_is_constrained, typing.get_args(kind)))
    return kind is bool or typing.get_origin(kind) in (Annotated, Literal)
