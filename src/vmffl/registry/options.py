"""The options of a part, which are read from the signature of its function."""

import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from vmffl.settings import problem_text

_NO_DEFAULT = inspect.Parameter.empty


@dataclass(frozen=True)
class Option:
    """The type and the default of one option.

    Attributes:
        annotation: The type against which a value is validated.
        default: The default value, or `inspect.Parameter.empty` if the option is required.
    """

    annotation: object
    default: object = _NO_DEFAULT

    @property
    def is_required(self) -> bool:
        """Whether the option has no default."""
        return self.default is _NO_DEFAULT

    @property
    def takes_none(self) -> bool:
        """Whether None is a valid value. If it is not, null in a config selects the default."""
        return type(None) in get_args(self.annotation)

    def parse(self, value: object) -> object:
        """Validate a value, and convert it to the option's type.

        Args:
            value: The value from a config, or the text of a command-line override.

        Returns:
            The converted value.

        Raises:
            ValueError: The value is not valid for this option.
        """
        config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
        # The type is wrapped in a tuple because TypeAdapter rejects a config for a model or a dataclass.
        adapter = TypeAdapter(tuple[self.annotation], config=config)  # type: ignore[name-defined]
        try:
            (parsed,) = adapter.validate_python((value,))
        except ValidationError as error:
            raise ValueError(problem_text(error.errors()[0])) from None
        return parsed


def options_of(function: Callable[..., object], supplied: int) -> dict[str, Option]:
    """Return a function's options: the arguments after the first `supplied` that can be passed by name."""
    parameters = list(inspect.signature(function).parameters.values())
    return {
        parameter.name: Option(_type_of(parameter, function), parameter.default)
        for parameter in parameters[supplied:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }


def module_name_of(function: Callable[..., object]) -> str:
    """Return the name of the module that defines a function, looking through any `partial`."""
    while isinstance(function, partial):
        function = function.func
    return function.__module__


def _type_of(parameter: inspect.Parameter, function: Callable[..., object]) -> object:
    """Return the annotated type. If there is none that can be resolved, return the type of the default."""
    if parameter.annotation is not parameter.empty:
        with suppress(NameError):
            return _resolve_annotation(parameter.annotation, function)
    if isinstance(parameter.default, bool | int | float | str):
        return type(parameter.default)
    return Any


def _resolve_annotation(annotation: object, function: Callable[..., object]) -> object:
    """Evaluate one annotation alone, since the others may use names that only a type checker imports."""
    module = sys.modules.get(module_name_of(function))
    namespace = vars(module) if module else {}
    holder = SimpleNamespace(__annotations__={"option": annotation})
    return get_type_hints(holder, namespace, include_extras=True)["option"]
