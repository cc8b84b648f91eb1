"""Write the command-line and config references of the manual, from the help texts and docstrings."""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import docstring_parser
import typer.main
from pydantic import BaseModel

from vmffl.backbones import BACKBONES
from vmffl.cli import app
from vmffl.cli.options import is_argument, usage_of
from vmffl.evaluation.config import BenchmarkSettings, EvaluationSettings, JobSettings
from vmffl.losses.factory import LOSSES, MARGINS, LossSettings
from vmffl.registry import Registry
from vmffl.study import StudySettings
from vmffl.training import TrainConfig
from vmffl.training.recipes import RECIPES

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "<!-- docs/write_reference.py writes this page from the code. Do not edit it by hand. -->"
KEY_HEADER = ["Key", "Default", "Description"]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def as_yaml(value: object) -> str:
    """Return a default as a config file spells it."""
    if isinstance(value, str) and value:
        return f"`{value}`"
    return f"`{json.dumps(value)}`"


def parsed_docstring(documented: object) -> docstring_parser.Docstring:
    """Parse the docstring of a function or a class."""
    return docstring_parser.parse(inspect.getdoc(documented) or "", docstring_parser.DocstringStyle.GOOGLE)


def descriptions(documented: object) -> dict[str, str]:
    """Return the description of each argument or attribute, by its name."""
    return {entry.arg_name: entry.description or "" for entry in parsed_docstring(documented).params}


# The command line


def parameter_row(parameter: Any) -> list[str]:
    """Return the spelling, the default and the help text of an argument or an option."""
    if is_argument(parameter):
        spelling = parameter.metavar
    elif parameter.is_flag:
        spelling = " / ".join([*parameter.opts, *parameter.secondary_opts])
    else:
        spelling = f"{parameter.opts[0]} {parameter.metavar}"

    if parameter.required:
        default = "Required"
    elif parameter.default is None or parameter.default is False:
        default = ""
    else:
        default = f"`{parameter.default}`"
    return [f"`{spelling}`", default, parameter.help]


def parameter_table(command: Any) -> str:
    """Return the table of a command's arguments and options."""
    return table(["Argument or option", "Default", "Description"], map(parameter_row, command.params))


def commands_of(group: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each command with its full name, such as `gallery add`."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_of(command, f"{prefix}{name} ")
        else:
            yield prefix + name, command


def command_line_page() -> Iterator[str]:
    """Yield the blocks of the command-line reference."""
    program: Any = typer.main.get_command(app)
    yield "# Command line"
    yield inspect.cleandoc(program.help)
    yield "`python -m vmffl` is the same program."
    yield table(
        ["Command", "What it does"],
        [
            [f"[`vmffl {name}`](#vmffl-{name.replace(' ', '-')})", command.help.splitlines()[0]]
            for name, command in commands_of(program)
        ],
    )
    yield "## Global options"
    yield parameter_table(program)
    for name, command in commands_of(program):
        arguments = [usage_of(parameter) for parameter in command.params if is_argument(parameter)]
        yield f"## vmffl {name}"
        yield f"```text\n{' '.join(['vmffl', name, '[OPTIONS]', *arguments])}\n```"
        yield inspect.cleandoc(command.help)
        yield parameter_table(command)


# Configs


def recipe_table(folder: Path) -> str:
    """Return the name of each config in a folder, with the first paragraph of its comment."""
    rows = []
    for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem):
        lines = path.read_text(encoding="utf-8").splitlines()
        first_paragraph = takewhile(lambda line: line.startswith("# "), lines)
        name = path.relative_to(RECIPES).with_suffix("").as_posix()
        rows.append([f"`{name}`", " ".join(line.removeprefix("# ") for line in first_paragraph)])
    return table(["Name", "Description"], rows)


def is_section(annotation: object) -> bool:
    """Return whether a field of this type holds further keys."""
    return inspect.isclass(annotation) and issubclass(annotation, BaseModel)


def key_rows(settings: type[BaseModel], names: Iterable[str], prefix: str = "") -> Iterator[list[str]]:
    """Yield the key, the default and the description of some fields of a settings class."""
    described: dict[str, str] = {}
    for base in reversed(settings.__mro__):
        if base.__module__.startswith("vmffl"):
            described |= descriptions(base)
    for name in names:
        field = settings.model_fields[name]
        default = "" if field.is_required() else as_yaml(field.get_default(call_default_factory=True))
        yield [f"`{prefix}{field.alias or name}`", default, described[name]]


def section_blocks(settings: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield the description and the table of a config section, and then those of the sections inside it."""
    fields = settings.model_fields
    sections = {name: field.annotation for name, field in fields.items() if is_section(field.annotation)}
    names = [name for name in fields if name not in sections]
    registry = getattr(settings, "registry", None)
    if registry is not None:
        names = ["name"]  # The other keys depend on the part, so each part has a table of its own.
    if prefix:
        yield f"### {prefix.removesuffix('.')}"
        yield parsed_docstring(settings).short_description or ""
    yield table(KEY_HEADER, key_rows(settings, names, prefix))

    if registry is BACKBONES:
        yield from part_blocks(BACKBONES, prefix)
    if registry is LOSSES:
        # A config gives the name of a margin and a switch for the prior, where the code takes objects.
        yield from part_blocks(LOSSES, prefix, lambda name: LossSettings(name=name).options())
        yield from part_blocks(MARGINS, prefix)
    for name, section in sections.items():
        assert section is not None
        yield from section_blocks(section, f"{prefix}{name}.")


def part_blocks(
    registry: Registry[Any], prefix: str, defaults_of: Callable[[str], Mapping[str, object]] | None = None
) -> Iterator[str]:
    """Yield the description and the options of each built-in part."""
    names_by_function: dict[object, list[str]] = {}  # The IResNets, for example, share one function.
    for name in filter(registry.is_built_in, registry.names()):
        function = registry.find(name)
        names_by_function.setdefault(getattr(function, "func", function), []).append(name)

    for function, names in names_by_function.items():
        yield f"#### {registry.kind.capitalize()} {', '.join(names)}"
        yield parsed_docstring(function).short_description or ""
        rows = []
        for key, option in registry.options(names[0]).items():
            if option.is_required:
                default = "Required"
            elif defaults_of is not None:
                default = as_yaml(defaults_of(names[0])[key])
            else:
                values = [as_yaml(registry.options(name)[key].default) for name in names]
                default = ", ".join(dict.fromkeys(values))
            rows.append([f"`{prefix}{key}`", default, descriptions(function)[key]])
        if rows:
            yield table(KEY_HEADER, rows)


def config_page() -> Iterator[str]:
    """Yield the blocks of the config reference."""
    yield "# Recipes and config keys"
    yield (
        "This page lists the recipes, and every key of a training, evaluation or study config. "
        "[Train a model](../guides/train.md#change-the-settings) explains how to write a config."
    )
    yield "## Recipes"
    yield "Give one of these names to `vmffl train --config`, or to the key `extends` of your own config."
    yield recipe_table(RECIPES)

    yield "## Training configs"
    yield "The defaults apply to the keys that neither your config nor a recipe that it extends has set."
    yield from section_blocks(TrainConfig)

    yield "## Benchmark keys"
    yield parsed_docstring(BenchmarkSettings).long_description or ""
    yield table(KEY_HEADER, key_rows(BenchmarkSettings, BenchmarkSettings.model_fields))

    yield "## Evaluation configs"
    yield (
        "`vmffl eval --config` takes the [benchmark keys](#benchmark-keys) and the keys below. "
        "[Evaluate and compare models](../guides/evaluate.md#run-several-benchmarks-from-a-config) has an "
        "example, and explains the key `models`."
    )
    job_keys = [name for name in JobSettings.model_fields if name not in BenchmarkSettings.model_fields]
    output_keys = [name for name in EvaluationSettings.model_fields if name != "side_by_side"]  # Computed.
    yield table(KEY_HEADER, [*key_rows(JobSettings, job_keys), *key_rows(EvaluationSettings, output_keys)])

    yield "## Study configs"
    yield "[`vmffl study --config`](../guides/paper.md#run-a-study) takes a file with these keys."
    yield from section_blocks(StudySettings)
    yield "These studies come with vmffl:"
    yield recipe_table(RECIPES / "studies")


def pages() -> dict[str, str]:
    """Return the text of each generated page, by its file name."""
    blocks = {"cli.md": command_line_page(), "config.md": config_page()}
    return {name: "\n\n".join([NOTICE, *page]) + "\n" for name, page in blocks.items()}


if __name__ == "__main__":
    for file_name, text in pages().items():
        (REFERENCE / file_name).write_text(text, encoding="utf-8")
