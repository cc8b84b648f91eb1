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
    """A dictionary from names to the functions that build the parts of one kind.

    A name that ends in `/`, such as `timm/`, is a family of parts. Its function takes the text after the
    slash as an extra first argument.

    Args:
        kind: What the parts are called in messages, such as "backbone".
        supplied: The number of leading arguments of each function that vmffl supplies. The remaining
            arguments are the part's options.
    """

    def __init__(self, kind: str, supplied: int) -> None:
        super().__init__()
        self.kind = kind
        self._supplied = supplied
        self._built_in: frozenset[str] = frozenset()
        self._replaceable: frozenset[str] = frozenset()

    def mark_as_built_in(self, replaceable: Iterable[str] = ()) -> None:
        """Mark the parts that are registered so far as built in. Later parts count as a user's own.

        Args:
            replaceable: The built-in names that a plugin may still register. They were free in an earlier
                release, so a plugin may already use them.
        """
        self._built_in = frozenset(self)
        self._replaceable = frozenset(replaceable)

    def register(self, name: str) -> Callable[[Function], Function]:
        """Return a decorator that registers a function under a name.

        Args:
            name: The name of the part, or of a family if it ends in `/`.

        Returns:
            A decorator that registers its argument and returns it unchanged.

        Raises:
            InputError: `name` is empty or is not a string. The decorator raises it if `name` belongs to a
                built-in part that cannot be replaced.
        """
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
                raise InputError(f"'{name}' is a built-in {self.kind}. Register yours under another name.")
            logger.warning(
                f"the {self.kind} '{name}' from {new_source} replaces the built-in one of that name"
            )
        elif old_source != new_source:
            logger.warning(f"the {self.kind} '{name}' from {new_source} replaces the one from {old_source}")

    def find(self, name: str) -> Callable[..., Built]:
        """Look up the function that builds a part.

        If the name is unknown, or a plugin may replace it, the plugins are loaded first.

        Args:
            name: The name of the part.

        Returns:
            The function. For a member of a family, its first argument is already bound.

        Raises:
            InputError: No part has this name.
        """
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
        """List the registered names.

        Returns:
            The names as a user writes them. A family has the form `timm/NAME`.
        """
        return [f"{name}NAME" if name.endswith("/") else name for name in self]

    def is_built_in(self, name: str) -> bool:
        """Check whether a part comes with vmffl.

        Args:
            name: The name of the part.

        Returns:
            True for a built-in part, and False for one that a user or a plugin registered.

        Raises:
            InputError: No part has this name.
        """
        self.find(name)  # This rejects an unknown name.
        prefix, slash, _ = name.partition("/")
        return prefix + slash in self._built_in

    def options(self, name: str) -> dict[str, Option]:
        """Read the options of a part from the signature of its function.

        Args:
            name: The name of the part.

        Returns:
            The type and the default of each option, by the option's name.

        Raises:
            InputError: No part has this name.
        """
        return options_of(self.find(name), self._supplied)

    def arguments(self, name: str, section: Mapping[str, object]) -> dict[str, Any]:
        """Collect the keyword arguments for a part's function.

        Args:
            name: The name of the part.
            section: The keys and values of a validated config section.

        Returns:
            Every option of the part, with its value in `section` or else its default.

        Raises:
            InputError: No part has this name.
        """
        arguments = {}
        for key, option in self.options(name).items():
            value = section.get(key, option.default)
            if value is None and not option.takes_none:
                value = option.default
            arguments[key] = value
        return arguments

    def create(self, name: str, /, *supplied: object, **options: object) -> Built:
        """Build a part by calling its function.

        Args:
            name: The name of the part.
            *supplied: The leading arguments, which vmffl supplies.
            **options: The part's options.

        Returns:
            The result of the function.

        Raises:
            InputError: No part has this name, or its function raised an error. Only an `OSError` from a
                built-in part is passed on unchanged.
        """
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
