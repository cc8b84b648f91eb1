"""Describing what a program can rely on: names, arguments, flags, and how configs resolve."""

import inspect
import json
import os
from enum import EnumType
from importlib import import_module
from typing import is_typeddict

import typer.main
from pydantic import BaseModel

from vmffl.cli import app
from vmffl.training import load_config

PACKAGES = [
    "align",
    "backbones",
    "benchmarks",
    "digits",
    "embeddings",
    "evaluation",
    "losses",
    "metrics",
    "model",
    "optim",
    "training",
    "vmf",
]
# The docs offer these names, although their modules have no `__all__`.
DOCUMENTED = {"vmffl.devices": ["reuse_freed_memory"]}
CONFIGS = [
    *([recipe] for recipe in ("msceleb", "casia", "small-data", "small-ensemble", "lfw-dev", "lfw-hour")),
    *([recipe] for recipe in ("msceleb-stable", "casia-stable", "lfw-paper")),
    ["confidence", "init=model"],
    ["lfw-study", "loss.name=softmax", "loss.center_weight=0.1"],
    ["lfw-study", "loss.name=l2_softmax", "loss.triplet_margin=1"],
    ["lfw-study", "loss.name=triplet", "data.per_person=4", "loss.learn_kappa=false"],
    ["small-data", "model.backbone.name=casianet", "model.backbone.blocks=null", "loss.margin=arcface"],
    ["msceleb", "model.backbone.name=iresnet50", "loss.margin=multiplier", "loss.m=2", "loss.shard=true"],
    ["msceleb", "model.backbone={name: iresnet18, blocks: [1, 1], width: 8}", "model.crop.face=largest"],
]


def parameters(function):
    """Each one's name, kind and, where that is a plain value, default."""
    described = []
    for name, parameter in inspect.signature(function).parameters.items():
        default = parameter.default
        shown = repr(default) if isinstance(default, int | float | str | None) else "optional"
        described.append(
            f"{name} {parameter.kind.name} {'required' if default is parameter.empty else shown}"
        )
    return described


def members(name, value):
    """The parameters of a name and of its public methods, by dotted name; None for what is only read."""
    if is_typeddict(value):  # It has keys, and no signature.
        yield name, None
        yield from ((f"{name}.{key}", None) for key in value.__annotations__)
        return
    is_ours = getattr(value, "__module__", "").startswith("vmffl")
    takes_arguments = is_ours and (inspect.isfunction(value) or inspect.isclass(value))
    if inspect.isclass(value) and issubclass(value, BaseModel):
        yield from ((f"{name}.{field}", None) for field in value.model_fields)
        takes_arguments = False
    is_constant = isinstance(value, EnumType) or (inspect.isclass(value) and issubclass(value, Exception))
    yield name, parameters(value) if takes_arguments and not is_constant else None
    for base in value.__mro__ if is_ours and inspect.isclass(value) else ():
        for key in vars(base) if base.__module__.startswith("vmffl") else ():
            if not key.startswith(("_", "model_")) and hasattr(value, key):
                member = getattr(value, key)
                yield f"{name}.{key}", parameters(member) if inspect.isroutine(member) else None


def names(exported):
    """`exported` lists each package's names."""
    return {
        key: described
        for package, listed in exported.items()
        for name in listed
        for key, described in members(f"{package}.{name}", getattr(import_module(package), name))
    }


def flags():
    commands = typer.main.get_command(app).commands
    return {
        name: [
            flag
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts)
            if flag[0] == "-"
        ]
        for name, command in commands.items()
    }


def flattened(values, prefix=""):
    for key, value in values.items() if isinstance(values, dict) else enumerate(values):
        is_section = isinstance(value, dict) or (key == "benchmarks" and value)
        yield from flattened(value, f"{prefix}{key}.") if is_section else [(f"{prefix}{key}", value)]


def resolved(recipe, *overrides):
    text = load_config(recipe, overrides).model_dump_json().replace(os.getcwd(), ".")  # noqa: PTH109
    return dict(flattened(json.loads(text)))


def record_interface(target):
    exported = {p: import_module(p).__all__ for p in ("vmffl", *(f"vmffl.{name}" for name in PACKAGES))}
    exported |= DOCUMENTED
    sections = {"exported": exported, "names": names(exported), "flags": flags()}
    sections["configs"] = {json.dumps(config): resolved(*config) for config in CONFIGS}
    lines = [json.dumps([kind, *item]) for kind, section in sections.items() for item in section.items()]
    (target / "interface.jsonl").write_text("\n".join(lines) + "\n")
