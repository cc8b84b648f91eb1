"""The command-line reference is generated from the help, so the help must be complete and readable."""

import re
from typing import Literal, get_args, get_origin, get_type_hints

import pytest
import typer.main

from vmffl.cli import app

PROGRAM = typer.main.get_command(app)
COMMANDS = {"vmffl": PROGRAM, **PROGRAM.commands}
COMMANDS |= {f"gallery {name}": command for name, command in COMMANDS.pop("gallery").commands.items()}


@pytest.fixture(autouse=True)
def _eighty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def choices_in(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for inner in get_args(annotation) for choice in choices_in(inner)]


@pytest.mark.parametrize("words", [[], ["gallery"]])
def test_no_summary_is_cut_short(cli, words):
    group = PROGRAM.commands["gallery"] if words else PROGRAM
    lines = cli(*words, "--help").out.partition("Commands:\n")[2].splitlines()
    shown = dict(line.split(maxsplit=1) for line in lines)
    assert shown == {name: command.help.partition("\n\n")[0] for name, command in group.commands.items()}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_parameter_has_help_in_sentences(name):
    for parameter in COMMANDS[name].params:
        assert re.fullmatch(r"[A-Z].+\.", parameter.help or ""), parameter.name
        assert parameter.help.count("`") % 2 == 0, parameter.name


@pytest.mark.parametrize("name", COMMANDS)
def test_every_value_has_a_metavar_that_lists_any_choices(name):
    command = COMMANDS[name]
    annotations = get_type_hints(command.callback)
    for parameter in command.params:
        if parameter.param_type_name == "argument":
            assert re.fullmatch(r"[A-Z_=]+", parameter.metavar or ""), parameter.name
        elif choices := choices_in(annotations[parameter.name]):
            assert parameter.metavar == "|".join(choices)
        else:
            assert parameter.is_flag or parameter.metavar, parameter.name


@pytest.mark.parametrize("name", PROGRAM.commands)
def test_the_help_shows_no_python_types(cli, name):
    assert not re.search(r"<[a-z][^>]*>", cli(name, "--help").out)


@pytest.mark.parametrize(
    "usage",
    ["verify [OPTIONS] A B", "identify [OPTIONS] IMAGE...", "eval [OPTIONS] [BENCHMARK] [OPTION=VALUE]..."],
)
def test_the_usage_line_marks_optional_and_repeated_arguments(cli, usage):
    assert cli(usage.split()[0], "--help").out.startswith(f"Usage: vmffl {usage}\n")
