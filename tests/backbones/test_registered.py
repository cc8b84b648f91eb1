"""A part that a user registers is the user's own, even if vmffl defines its function."""

from functools import partial

import pytest

from vmffl import register_backbone
from vmffl.backbones import BACKBONES, BackboneSettings, Res27


@pytest.fixture(autouse=True)
def _mine():
    register_backbone("mine")(partial(Res27, dim=24))
    yield
    del BACKBONES["mine"]


def test_a_partial_of_a_built_in_backbone_has_its_defaults_stored():
    assert BackboneSettings(name="mine").model_dump()["dim"] == 24


def test_it_can_be_registered_again():
    register_backbone("mine")(partial(Res27, dim=32))
    assert BackboneSettings(name="mine").options()["dim"] == 32


@pytest.mark.parametrize(("name", "wanted"), [("mine", False), ("res27", True), ("timm/resnet18", True)])
def test_only_vmffls_own_names_are_built_in(name, wanted):
    assert BACKBONES.is_built_in(name) == wanted
