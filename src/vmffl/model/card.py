"""The `model` section of a config, and the model card that is stored with a model's weights."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from vmffl.align.faces import DetectorName
from vmffl.backbones import BackboneSettings
from vmffl.backbones.factory import default_preprocessing
from vmffl.embeddings.calibration import Calibration, LengthKappa, NonMatedScores
from vmffl.embeddings.decisions import Rule, Threshold
from vmffl.embeddings.scores import LikelihoodRatio, Score
from vmffl.embeddings.signatures import same_signature
from vmffl.files.published import PUBLISHED
from vmffl.model.preprocessing import Preprocessing
from vmffl.settings import Settings, merged

EXTERNAL = "external"  # The backbone's name for a network that vmffl can run but cannot build.

HELD_OUT = "the identities that its training held out"
# A stored card says what its likelihood ratio was fitted on only if that is one of these.
_PUBLIC_DATA = (HELD_OUT, "peopleDevTrain", "peopleDevTest")
# In the origin of a threshold, this is the title of any benchmark but LFW, which may name a file or folder.
_BENCHMARK_TITLE = re.compile(r"(?<= pairs) of (?!LFW, ).*(?=, [-\d]{10}$)", re.DOTALL)

# Clusters and audits compare each face with many others, so they need a stricter threshold than one pair
# does. By default it lies this fraction of the way from the verification threshold to a cosine of 1.
_CLUSTER_THRESHOLD_SHARE = 0.15

Weights = dict[str, str]
"""A hash of each of a network's tensors, by the tensor's name."""


class ModelSettings(Preprocessing):
    """The network and the preprocessing of its input: the `model` section of a config.

    It has all the keys of `Preprocessing`. A backbone can be registered with its own defaults for them.

    Attributes:
        backbone: The network that maps a crop to a feature: its name and its options.
        members: The number of backbones in an ensemble. They are trained side by side, each with its own
            loss, and their features are concatenated, so the embedding has `model.members` ×
            `model.backbone.dim` dimensions. More than one member cannot be combined with `loss.shard` or with
            a `loss.sample_rate` below 1.

    Example:
        >>> from vmffl.model import ModelSettings
        >>> ModelSettings(backbone={"name": "res27"}).input_shape
        (1, 112, 96)
        >>> ModelSettings(backbone={"name": "iresnet50"}).input_shape
        (3, 112, 112)
    """

    backbone: BackboneSettings = BackboneSettings()
    members: Annotated[int, Field(ge=1, le=32)] = 1

    @model_validator(mode="before")
    @classmethod
    def _add_default_preprocessing(cls, values: object) -> object:
        if not isinstance(values, Mapping):
            return values
        name = _backbone_name(values.get("backbone"))
        if name is None:
            return values
        return merged(default_preprocessing(name), values)

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing settings alone, without `backbone` and `members`."""
        return Preprocessing(**{key: getattr(self, key) for key in Preprocessing.model_fields})

    @classmethod
    def without_backbone(cls, preprocessing: Preprocessing) -> "ModelSettings":
        """Create the settings of a network that vmffl can run but cannot build, such as an ONNX graph.

        Args:
            preprocessing: The input that the network expects.

        Returns:
            Settings with this preprocessing, whose backbone has the name "external".
        """
        settings = cls.parse(
            {key: value for key, value in preprocessing if key != "backbone"}, "preprocessing"
        )
        return _with_unchecked_backbone(settings, {"name": EXTERNAL})


def _backbone_name(backbone: object) -> str | None:
    """Return the name in a `backbone` section, parsed or not, or None if it has no valid one."""
    if isinstance(backbone, BackboneSettings):
        return backbone.name
    if isinstance(backbone, Mapping) and isinstance(backbone.get("name"), str):
        return backbone["name"]
    return None


def _with_unchecked_backbone(settings: ModelSettings, section: Mapping[str, object]) -> ModelSettings:
    """Return the settings with a backbone that is only named, and will never be built.

    The section is stored without validation, so no registry needs to know the backbone or its options.
    """
    # `model_construct(**section)` would mistake an option named `cls` for its own argument.
    backbone = BackboneSettings.model_construct().model_copy(update=section)
    return settings.model_copy(update={"backbone": backbone})


class TeacherLink(Settings):
    """The model whose embeddings a student has learned, and with which it may therefore be compared."""

    name: str  # For messages: the name of a published model, or else "its teacher".
    signature: tuple[float, ...]  # The teacher's embedding of a fixed image.
    threshold: Threshold | None = None  # The teacher's threshold, if it is for the cosine score.

    def is_to(self, signature: np.ndarray) -> bool:
        """Return whether the teacher is the model with this signature."""
        return same_signature(np.array(self.signature), signature)


class ModelCard(Settings):
    """Everything that a model file stores about its network, apart from the weights.

    Every value but `model` and `licence` was fitted for particular weights. A card that comes from a
    `FaceModel` remembers them, as do its copies, and `for_weights` drops what no longer holds for others.

    Attributes:
        model: The backbone and the preprocessing.
        has_head: Whether the network has a confidence head, which predicts κ.
        unsure_below: The model is unsure of a face whose κ is lower than this.
        threshold: The verification threshold, if one is stored.
        length_kappa: The formula that gives κ from a feature's norm, if one was fitted.
        licence: The licence of the published weights that the model contains or was trained from.
        cluster_threshold: The cosine threshold for clustering and audits. None derives it from `threshold`.
        likelihood_ratio: The calibration that turns a score into a likelihood ratio, if one was fitted.
        non_mated: The distribution of the cosines between different identities, if it was fitted. It sets the
            threshold of a gallery.
        teacher: The model that this one was distilled from, if any.
    """

    model: ModelSettings
    has_head: bool = False
    unsure_below: float | None = None
    threshold: Threshold | None = None
    length_kappa: LengthKappa | None = None
    licence: str | None = None
    cluster_threshold: float | None = None
    likelihood_ratio: LikelihoodRatio | None = None
    non_mated: NonMatedScores | None = None
    teacher: TeacherLink | None = None
    _fitted_for: Weights | None = None  # A file needs no such record, because it holds the weights too.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelCard) and dict(self) == dict(other)

    def fitted(self) -> list[str]:
        """Return the names, for messages, of what has been fitted."""
        values = {
            "threshold": self.threshold,
            "threshold for clusters": self.cluster_threshold,
            "κ": self.has_kappa or None,
            "limit for a low κ": self.unsure_below,
            "likelihood ratio": self.likelihood_ratio,
            "threshold for galleries": self.non_mated,
            "link to its teacher": self.teacher,
        }
        return [name for name, value in values.items() if value is not None]

    def for_weights(self, weights: Weights) -> "ModelCard":
        """Return the card without anything that was fitted for other weights.

        A card that remembers no weights is taken to be for these.
        """
        before = weights if self._fitted_for is None else self._fitted_for
        changed = {name for name, _ in before.items() ^ weights.items()}
        if any(not name.startswith("head.") for name in changed):
            # A head is fitted for its backbone too, unless the two were trained together.
            is_head_trained = any(name.startswith("head.") and name.endswith("weight") for name in changed)
            card = ModelCard(
                model=self.model, licence=self.licence, has_head=self.has_head and is_head_trained
            )
        elif changed and self.has_head:
            card = self.without_kappa().model_copy(update={"has_head": True})
        else:
            card = self.model_copy()
        card._fitted_for = weights if card.fitted() else None
        return card

    def without_kappa(self) -> Self:
        """Return a copy without κ and without whatever was fitted for it, so that it can get a new κ."""
        dropped: dict[str, object] = {"has_head": False, "length_kappa": None, "unsure_below": None}
        if self.threshold is not None and (self.threshold.score == "mls" or self.threshold.pool == "kappa"):
            dropped["threshold"] = None
        if self.likelihood_ratio is not None and self.likelihood_ratio.uses_kappa:
            dropped["likelihood_ratio"] = None
        return self.model_copy(update=dropped)

    def loss_since(self, earlier: "ModelCard", reason: str) -> str | None:
        """Return a warning that names what an earlier card had fitted and this one lacks, if anything."""
        lost = [name for name in earlier.fitted() if name not in self.fitted()]
        if not lost:
            return None
        warning = (
            f"{reason}, so the model has lost what was fitted before: {', '.join(lost)}. "
            "Use `vmffl calibrate` to fit κ and a likelihood ratio, and `vmffl eval --store-threshold` to "
            "fit a threshold"
        )
        if earlier.teacher is not None and self.teacher is None:
            warning += (
                f". To keep its embeddings comparable with those of {earlier.teacher.name}, train it with "
                "teacher.model"
            )
        return warning

    @classmethod
    def parse_for_onnx(cls, values: Any, origin: object) -> Self:
        """Validate the model card of an ONNX file, apart from its backbone.

        The file's graph is the network. The model card only names the backbone, whose plugin may be absent.
        """
        try:
            model = dict(values["model"])
            backbone = dict(model.pop("backbone"))
        except (KeyError, TypeError, ValueError):
            return cls.parse(values, origin)
        if not isinstance(backbone.get("name", ""), str):
            return cls.parse(values, origin)
        card = cls.parse({**values, "model": model}, origin)
        return card.model_copy(update={"model": _with_unchecked_backbone(card.model, backbone)})

    def group_threshold(self) -> float | None:
        """Return the cosine threshold for clusters and audits, or None if the model has none."""
        if self.cluster_threshold is not None:
            return self.cluster_threshold
        if self.threshold is None or self.threshold.score != "cosine":
            return None
        return self.threshold.value + _CLUSTER_THRESHOLD_SHARE * (1 - self.threshold.value)

    @property
    def has_kappa(self) -> bool:
        """Whether the model gives each face a κ, from a head or from the feature's length."""
        return self.has_head or self.length_kappa is not None

    def with_detector(self, detector: DetectorName) -> Self:
        """Return a copy that uses this face detector."""
        return self.model_copy(update={"model": self.model.with_crop(detector=detector)})

    def without_users_names(self) -> Self:
        """Return a copy that names none of the user's files and folders, because model files are shared."""

        def unnamed(threshold: Threshold | None) -> Threshold | None:
            if threshold is None:
                return None
            return threshold.model_copy(update={"origin": _BENCHMARK_TITLE.sub("", threshold.origin)})

        changes: dict[str, object] = {"threshold": unnamed(self.threshold)}
        ratio = self.likelihood_ratio
        if ratio is not None and ratio.fitted_on not in _PUBLIC_DATA:
            changes["likelihood_ratio"] = ratio.model_copy(update={"fitted_on": "its owner's data"})
        if self.teacher is not None:
            name = self.teacher.name if self.teacher.name in PUBLISHED else "its teacher"
            teacher = {"name": name, "threshold": unnamed(self.teacher.threshold)}
            changes["teacher"] = self.teacher.model_copy(update=teacher)
        return self.model_copy(update=changes)

    def without_program(self) -> dict[str, Any]:
        """Return the model card as JSON values for an ONNX file, without a second copy of its graph."""
        return self.model_dump(mode="json", exclude={"model": {"backbone": {"program"}}})

    def rule(self, score: Score | None = None, threshold: float | None = None) -> Rule:
        """Return the model's decision rule. A given `score` or `threshold` replaces the stored one."""
        rule = Rule.of(self.threshold, self.unsure_below, score, threshold)
        teacher_threshold = None if self.teacher is None else self.teacher.threshold
        return replace(
            rule,
            ratio=self.likelihood_ratio,
            calibration=self.calibration,
            teacher_threshold=teacher_threshold,
        )

    @property
    def calibration(self) -> Calibration:
        """The part of this card that the model's embeddings carry."""
        return Calibration(
            has_head=self.has_head,
            length_kappa=self.length_kappa,
            unsure_below=self.unsure_below,
            pair_threshold=Rule.of(self.threshold, None, "cosine", None).threshold,
            non_mated=self.non_mated,
        )
