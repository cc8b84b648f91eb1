"""A table of the parts of one kind, by name."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

from vmffl.errors import InputError, suggestion
from vmffl.plugins import HOW_TO_SUPPLY, load_plugins
from vmffl.registry.options import Option, module_name_of, options_of

logger = logging.getLogger(__name__)
Built = TypeVar("Built")
Function = TypeVar("Function", bound=Callable[..., Any])


class Registry(dict[str, Callable[..., Built]], Generic[Built]):
    """The functions that build the parts of one kind, by name.

    `kind` names that kind in messages, as in "backbone". The first `supplied` arguments of each function
    come from vmffl, and the rest are the part's options.

    A name that ends in `/` is a family, such as `timm/`. Its function takes the text after the slash as an
    extra first argument.
    """

    def __init__(self, kind: str, supplied: int) -> None:
        super().__init__()
        self.kind = kind
        self._supplied = supplied
        self._built_in: frozenset[str] = frozenset()
        self._replaceable: frozenset[str] = frozenset()

    def mark_as_built_in(self, replaceable: Iterable[str] = ()) -> None:
        """Record that the parts registered so far come with vmffl. Any later one is a user's own.

        `replaceable` has the names that an earlier release left free, and that a plugin may therefore use.
        """
        self._built_in = frozenset(self)
        self._replaceable = frozenset(replaceable)

    def register(self, name: str) -> Callable[[Function], Function]:
        """Return a decorator that registers a function under this name."""
        if not isinstance(name, str) or not name:
            raise InputError(f'register_{self.kind} needs a name, as in @register_{self.kind}("mine")')

        def decorator(function: Function) -> Function:
            if name in self:
                self._check_replacement(name, function)
            self[name] = function
            self._built_in -= {name}
            return function

        return decorator

    def _check_replacement(self, name: str, function: Callable[..., object]) -> None:
        """Refuse to replace most built-in parts, and warn if the replaced part is from another file."""
        old_source = _source(self[name])
        new_source = _source(function)
        if name in self._built_in:
            if name not in self._replaceable:
                raise InputError(f"'{name}' is a built-in {self.kind}: give yours another name")
            logger.warning(f"the {self.kind} '{name}' of {new_source} replaces the built-in one of that name")
        elif old_source != new_source:
            logger.warning(f"the {self.kind} '{name}' of {new_source} replaces that of {old_source}")

    def find(self, name: str) -> Callable[..., Built]:
        """Return the function of a part. A name that a plugin may have first makes the plugins load."""
        prefix, slash, member = name.partition("/")
        family = prefix + slash
        is_unknown = name not in self and family not in self
        if is_unknown or name in self._replaceable:
            load_plugins()
        if member and family in self:
            return partial(self[family], member)
        if name not in self or name.endswith("/"):
            raise InputError(
                f"there is no {self.kind} '{name}'. {suggestion(name, self.names())} {HOW_TO_SUPPLY}"
            )
        return self[name]

    def names(self) -> list[str]:
        """Return the names as a user writes them, with a family in the form `timm/NAME`."""
        return [f"{name}NAME" if name.endswith("/") else name for name in self]

    def is_built_in(self, name: str) -> bool:
        """Return whether a part comes with vmffl, and not from a plugin."""
        self.find(name)  # This refuses an unknown name.
        prefix, slash, _ = name.partition("/")
        return prefix + slash in self._built_in

    def options(self, name: str) -> dict[str, Option]:
        """Return the type and the default of each option of a part."""
        return options_of(self.find(name), self._supplied)

    def arguments(self, name: str, section: Mapping[str, object]) -> dict[str, Any]:
        """Return every option of a part, with its value in a validated section or else its default."""
        arguments = {}
        for key, option in self.options(name).items():
            value = section.get(key, option.default)
            if value is None and not option.takes_none:
                value = option.default
            arguments[key] = value
        return arguments

    def create(self, name: str, /, *supplied: object, **options: object) -> Built:
        """Build a part. An error in its function becomes an InputError that names the part."""
        try:
            return self.find(name)(*supplied, **options)
        except InputError:
            raise
        except Exception as error:  # A user's code can raise anything.
            if isinstance(error, OSError) and self.is_built_in(name):
                raise
            raise InputError.caused_by(f"the {self.kind} '{name}' could not be built", error) from error


def _source(function: Callable[..., object]) -> str:
    """Return the file that defines a function, or the name of its module if that has no file."""
    module_name = module_name_of(function)
    return getattr(sys.modules.get(module_name), "__file__", None) or module_name
