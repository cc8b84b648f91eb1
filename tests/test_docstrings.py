"""The reference is generated from docstrings, so they must be complete and their examples must run."""

import dataclasses
import doctest
import inspect
from enum import EnumType
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import get_args, is_typeddict

import docstring_parser
import pytest
from helpers import REPOSITORY, photograph, save
from pydantic import BaseModel

import vmffl
from vmffl.backbones import BACKBONES
from vmffl.evaluation.config import EvaluationSettings
from vmffl.losses.factory import LOSSES, MARGINS
from vmffl.study import StudySettings
from vmffl.training import TrainConfig

SOURCE = Path(vmffl.__file__).parent
# PyTorch and scikit-learn call these methods, and document them.
HOOKS = {"extra_repr", "get_extra_state", "set_extra_state"}


def is_ours(value):
    return getattr(value, "__module__", "").startswith("vmffl")


def public_names():
    """Every public function and class, once, under the shortest name that offers it."""
    packages = sorted(page.stem for page in (REPOSITORY / "docs/reference/api").glob("*.rst"))
    found = {}
    for package in packages:
        for name in import_module(package).__all__:
            value = getattr(import_module(package), name)
            is_documented_here = inspect.isfunction(value) or inspect.isclass(value)
            if is_documented_here and is_ours(value) and value not in found.values():
                found[f"{package}.{name}"] = value
    return found


def config_sections(annotation):
    for inner in get_args(annotation):
        yield from config_sections(inner)
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        yield annotation
        for field in annotation.model_fields.values():
            yield from config_sections(field.annotation)


def parsed(text):
    return docstring_parser.parse(text or "", docstring_parser.DocstringStyle.GOOGLE)


def described_names(text):
    entries = [entry for entry in parsed(text).params if entry.description]
    return {entry.arg_name.lstrip("*") for entry in entries}


def arguments(function):
    return set(inspect.signature(function).parameters) - {"self", "cls"}


def function_faults(function):
    text = inspect.getdoc(function)
    if not text:
        yield "has no docstring"
        return
    for name in sorted(arguments(function) - described_names(text)):
        yield f"does not describe the argument {name}"
    for name in sorted(described_names(text) - arguments(function)):
        yield f"describes {name}, which is not an argument"
    returns_a_value = inspect.signature(function).return_annotation not in (None, "None")
    if returns_a_value and parsed(text).returns is None:
        yield "does not describe what it returns"


def fields(cls):
    """The names that the docstring of a class must describe."""
    if issubclass(cls, BaseModel):
        return set(cls.model_fields)
    if is_typeddict(cls):
        return set(cls.__annotations__)
    if dataclasses.is_dataclass(cls):
        return {field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")}
    if issubclass(cls, tuple):
        return set(cls._fields)
    if isinstance(cls, EnumType):
        return set(cls.__members__)
    return arguments(cls.__init__) if is_ours(cls.__init__) else set()


def field_faults(cls):
    text = vars(cls).get("__doc__")
    if not text or text.startswith(f"{cls.__name__}("):  # A dataclass without one is given its signature.
        yield "has no docstring"
        return
    described = set()
    for base in filter(is_ours, cls.__mro__):
        described |= described_names(vars(base).get("__doc__"))
    for name in sorted(fields(cls) - described):
        yield f"does not describe {name}"


def member_faults(cls):
    names = {name for base in filter(is_ours, cls.__mro__) for name in vars(base)}
    for name in sorted(names - HOOKS - fields(cls)):
        if name.startswith(("_", "model_")):
            continue
        member = inspect.getattr_static(cls, name)
        if isinstance(member, property | cached_property) or ":meta private:" in (
            inspect.getdoc(member) or ""
        ):
            if not inspect.getdoc(member):
                yield f"{name} has no docstring"
        elif inspect.isroutine(getattr(cls, name)) and is_ours(getattr(cls, name)):
            yield from (f"{name} {fault}" for fault in function_faults(getattr(cls, name)))


PUBLIC_NAMES = public_names()


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_a_public_name_describes_its_arguments_and_result(name):
    value = PUBLIC_NAMES[name]
    if inspect.isclass(value):
        faults = [*field_faults(value), *member_faults(value)]
    else:
        faults = list(function_faults(value))
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    "section",
    dict.fromkeys([*config_sections(TrainConfig), StudySettings, EvaluationSettings]),
    ids=lambda section: section.__name__,
)
def test_a_config_section_describes_its_keys(section):
    assert list(field_faults(section)) == []


@pytest.mark.parametrize("registry", [BACKBONES, LOSSES, MARGINS], ids=lambda registry: registry.kind)
def test_built_in_parts_describe_their_options(registry):
    faults = []
    for name in filter(registry.is_built_in, registry.names()):
        function = registry.find(name)
        text = inspect.getdoc(getattr(function, "func", function))
        if not text:
            faults.append(f"{name} has no docstring")
        faults += [f"{name}: {option}" for option in registry.options(name).keys() - described_names(text)]
    assert faults == []


def modules_with_examples():
    for path in sorted(SOURCE.rglob("*.py")):
        if ">>> " in path.read_text(encoding="utf-8"):
            parts = path.relative_to(SOURCE.parent).with_suffix("").parts
            yield ".".join(parts).removesuffix(".__init__")


@pytest.fixture
def example_files(orl, trained):
    """The files that examples may name: a model, two images of one person, and a folder of four people."""
    Path("model.safetensors").write_bytes(trained.read_bytes())
    save(Path("a.jpg"), photograph(orl, 31, 1))
    save(Path("b.jpg"), photograph(orl, 31, 2))
    for person in range(31, 35):
        for number in range(1, 4):
            save(Path(f"photos/s{person}/{number}.jpg"), photograph(orl, person, number))


@pytest.fixture
def registries_restored():
    """An example may register a part, which later tests must not see."""
    from vmffl.benchmarks import READERS

    before = [(registry, dict(registry)) for registry in (BACKBONES, LOSSES, MARGINS, READERS)]
    yield
    for registry, parts in before:
        registry.clear()
        registry.update(parts)


@pytest.mark.parametrize("name", list(modules_with_examples()))
def test_the_examples_run(name, request, registries_restored):
    module = import_module(name)
    examples = [test for test in doctest.DocTestFinder().find(module, globs={}) if test.examples]
    source = "".join(example.source for test in examples for example in test.examples)
    if any(file in source for file in ("model.safetensors", "a.jpg", "photos")):
        request.getfixturevalue("example_files")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    results = [runner.run(test) for test in examples]
    assert results
    assert sum(result.failed for result in results) == 0
