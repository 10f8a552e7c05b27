"""How a setting is declared once, as a field of a dataclass, and what is derived from that."""

import argparse
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, overload

Arguments = ParamSpec("Arguments")
Init = Callable[..., None]


def setting(default: Any, help: str, flag: str | bool = True) -> Any:
    """`flag` is its name in commands and configuration files, if not its own; False if it has none."""
    return dataclasses.field(default=default, metadata={"help": help, "flag": flag})


def flags_of(settings: Any) -> dict[str, dataclasses.Field[Any]]:
    """A switch that is on by default has a flag that turns it off."""
    flags = {}
    for field in dataclasses.fields(settings):
        if flag := field.metadata.get("flag"):
            name = field.name if flag is True else flag
            flags[f"no_{name}" if field.default is True else name] = field
    return flags


def arguments_for(settings: Any, options: argparse.Namespace) -> dict[str, Any]:
    """Those of its fields that the flags in `options` give."""
    given = ((field, getattr(options, flag)) for flag, field in flags_of(settings).items() if flag in options)
    return {field.name: not value if field.default is True else value for field, value in given}


@overload
def takes(settings: Callable[Arguments, Any]) -> Callable[[Init], Callable[Concatenate[Any, Arguments], None]]: ...
@overload
def takes(settings: Any, options: str) -> Callable[[Init], Init]: ...
def takes(settings: Any, options: str | None = None) -> Any:
    """Turns `__init__(self, settings)` into one whose arguments are the fields of `settings`, with their help.

    With `options`, which describes them, any other keywords are passed on.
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
