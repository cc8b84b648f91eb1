"""Every key of a training config. The config reference is generated from the docstrings in this module."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

import torch
from pydantic import BeforeValidator, Field, model_validator

from vmffl.data.augment import AugmentSettings
from vmffl.data.download import DataPath
from vmffl.devices.hardware import Precision
from vmffl.devices.processes import cores_for_each_process
from vmffl.evaluation.config import BenchmarkSettings
from vmffl.files.published import ModelPath
from vmffl.losses.factory import LOSSES, LossSettings
from vmffl.model import ModelSettings
from vmffl.model.encoder import is_described
from vmffl.settings import AbsolutePath, Count, NonNegative, Positive, Seed, Settings, flattened

BelowOne = Annotated[float, Field(ge=0, lt=1)]
_MAX_DEFAULT_WORKERS = 4  # For each training process, unless `data.workers` is set.

KEYS_FREE_OF_WEIGHTS = ("model.crop.detector", "model.crop.face")
"""The keys of the `model` section that may differ from those of the `init` model."""


class DataSettings(Settings):
    """Which images to train on, which to hold out for validation, and how to load them.

    Attributes:
        root: The training images: a folder with one subfolder per identity, the folder that the paths in
            `data.list` start from, or a RecordIO file or its folder. `demo:train` names the ORL demo faces.
            This key is required, unless you pass a dataset to `train` in Python.
        list: A text file with one `path label` line per image. A relative path to this file is looked up in
            the current folder, then in `data.root`, then in the parent of `data.root`. With `null`, the
            images are found in `data.root` itself.
        aligned: With `true`, the images are aligned crops and no face detector runs. With `false`, faces are
            detected and aligned, even if the images have the size of a crop. With `null`, the images of a
            RecordIO file are treated as crops, and other images are aligned first; it is then an error if
            they all have the size of a crop.
        include: A file that lists the identities to use, one per line; LFW's people files work unchanged.
            The file is looked up in the same folders as `data.list`. With `null`, all identities are used.
        exclude: A file that lists the identities to leave out, in the same form as `data.include`. It can
            also be the findings file that `vmffl audit` writes. With `null`, nothing is left out.
        min_images: Identities with fewer usable images than this are left out.
        held_out: The fraction of the training identities' images that is held out for validation. These
            images measure the loss, the classification accuracy and, if there is a teacher, the agreement
            with it. Every identity keeps at least one training image.
        held_out_people: The approximate fraction of identities that is held out to measure verification.
            They are chosen by a hash of their names, and if the fraction is above 0 and there are 12 or more
            identities, at least 3 are held out. If 20 or more of them have at least two images each, the
            model also gets a likelihood ratio that is fitted on them.
        held_out_classes: The same as `data.held_out_people`, but to measure retrieval: Recall@1 and MAP@R. If
            there are 4 or more classes, at least 2 are held out. If both keys are above 0, the larger
            fraction is held out, and retrieval is measured.
        balance: The strength of class-balanced sampling. At 0, all images are sampled equally often. At 1,
            all identities are sampled equally often.
        per_person: The images of an identity are sampled in groups of up to this many, so that they share a
            batch. The triplet loss needs at least 2.
        cache: With `true`, the crops are stored in a cache on disk. With `false`, the images must be aligned
            crops and are decoded at every step, which suits a data set that is too large to copy. A damaged
            image is then reported by name and skipped.
        workers: The number of data loader processes for each training process. It does not change any
            result. With `null`, it is 0 on a CPU and up to 4 with a GPU.
    """

    root: DataPath | None = None
    list: Path | None = None
    aligned: bool | None = None
    include: Path | None = None
    exclude: Path | None = None
    min_images: Count = 1
    held_out: BelowOne = 0
    held_out_people: BelowOne = 0
    held_out_classes: BelowOne = 0
    balance: Annotated[float, Field(ge=0, le=1)] = 0
    per_person: Count = 1
    cache: bool = True
    workers: Annotated[int, Field(ge=0, le=256)] | None = None

    @property
    def origin(self) -> str:
        """The name of the data in messages: `root`, or "the dataset" if there is no root."""
        return str(self.root or "the dataset")

    def workers_on(self, device: torch.device) -> int:
        """Return the number of data loader workers for training on this device."""
        if self.workers is not None:
            return self.workers
        if device.type == "cpu":
            return 0  # Training itself uses every core.
        return min(_MAX_DEFAULT_WORKERS, cores_for_each_process())


def _as_sequence(value: object) -> object:
    """Accept a single name, or an empty value, where a list of names is expected."""
    if isinstance(value, str):
        return [value]
    return value or ()


def _as_yaml_text(value: object) -> object:
    """Convert a YAML section to the text form that the matching command-line option takes."""
    return json.dumps(value, default=str) if isinstance(value, Mapping) else value


class TeacherSettings(Settings):
    """Knowledge distillation: a teacher model whose embeddings the network learns to reproduce.

    Attributes:
        model: The teacher, which can be anything that `--model` accepts. Its loss is added to the loss that
            `loss.name` selects, and is the only loss if `loss.name` is `none`. With `null`, there is no
            teacher.
        weight: The factor by which the teacher's loss is multiplied.
        preprocessing: The preprocessing of a teacher that is another project's ONNX file. It takes the same
            values as `--preprocessing`, and can also be written as a YAML section. With `null`, the teacher
            is loaded as `--model` loads it without `--preprocessing`.
    """

    model: ModelPath | None = None
    weight: Positive = 1
    preprocessing: Annotated[str | None, BeforeValidator(_as_yaml_text)] = None


class OptimSettings(Settings):
    """The optimiser, the batch size and the learning rate schedule.

    Attributes:
        name: The optimiser: `sgd` is SGD with momentum, and `adamw` is AdamW. `muon` uses Muon
            (orthogonalised updates) for the network's weight matrices and kernels, and AdamW at one sixth of
            the learning rate for all other parameters. With `muon`, start with `optim.lr` at 0.03 and
            `optim.weight_decay` at 0.2.
        lr: The base learning rate, which the warm-up and `optim.schedule` scale.
        kappa_rate: The learning rate of a learned κ (`loss.learn_kappa`), as a fraction of that of the class
            weights. The default is the paper's. With `null`, which the recipes for small data sets use, it is
            0.1 without a margin and 0.001 with one.
        momentum: The momentum of SGD and Muon, and the first beta (β₁) of AdamW.
        weight_decay: The weight decay. It is an L2 penalty with `sgd`, and decoupled weight decay with
            `adamw` and `muon`.
        batch_size: The number of images in one optimiser step, in total over all processes and all gradient
            accumulation steps.
        accumulate: The number of gradient accumulation steps that each batch is divided into. Raise it if a
            batch does not fit in GPU memory.
        epochs: The number of passes over the training set. It also sets the length of the `cosine` and
            `linear` schedules.
        max_steps: Stop after this many steps, without changing the learning rate schedule. With `null`, the
            run completes all of `optim.epochs`.
        schedule: The learning rate schedule after the warm-up. `steps` divides the learning rate by 10 at
            each of `optim.milestones`. `cosine` (a half cosine) and `linear` (a straight line) both reach
            zero at the end of the last epoch.
        milestones: The epochs after which the `steps` schedule divides the learning rate by 10.
        warmup_epochs: The length of the warm-up in epochs, during which the learning rate rises linearly.
            Set either this key or `optim.warmup_steps`. Setting one replaces an inherited warm-up in either
            unit.
        warmup_steps: The length of the warm-up in steps, as an alternative to `optim.warmup_epochs`.
        clip: Gradient clipping: the maximum L2 norm of the whole gradient. With `null`, gradients are not
            clipped.
        clip_scope: Which gradients `optim.clip` limits. `all` covers every trained parameter. `backbone`
            covers only the network, and not the class weights of the loss.
        freeze: The parameters that are not trained, as module names or wildcard patterns with `*`, such as
            `[conv1, "layer[12]"]` or `[loss]`. A frozen batch norm layer also keeps its running statistics
            fixed, and uses them during training.
        freeze_batch_norm: With `true`, all batch norm layers of the backbone keep their running statistics
            fixed, and use them during training. Their scales and shifts are still trained.
        ema: The decay of an exponential moving average (EMA) of the weights and the batch norm statistics.
            The benchmarks and the saved model use this average. With `null`, no average is kept.
        relative: With `true`, each tensor of the network has its own learning rate: `optim.lr` multiplied by
            the tensor's root mean square at the start of the run. This needs `optim.name` to be `adamw`.
        fit_directions: With `true`, the weights of each class start at the mean direction of the embeddings
            of its images, and not at random. Use this to fine-tune a network that is already trained.
    """

    name: Literal["sgd", "adamw", "muon"] = "sgd"
    lr: Positive = 0.1
    kappa_rate: Positive | None = 1e-3
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.9
    weight_decay: NonNegative = 5e-4
    batch_size: Annotated[int, Field(ge=2, le=10**12)] = 120
    accumulate: Annotated[int, Field(ge=1, le=65_536)] = 1
    epochs: Annotated[int, Field(ge=1, le=10**9)] = 5
    max_steps: Count | None = None
    schedule: Literal["steps", "cosine", "linear"] = "steps"
    milestones: tuple[Positive, ...] = (2, 3, 4)
    warmup_epochs: NonNegative = 0
    warmup_steps: Annotated[int, Field(ge=0, le=10**12)] = 0
    clip: Positive | None = None
    clip_scope: Literal["all", "backbone"] = "all"
    freeze: Annotated[tuple[str, ...], BeforeValidator(_as_sequence)] = ()
    freeze_batch_norm: bool = False
    ema: BelowOne | None = None
    relative: bool = False
    fit_directions: bool = False

    @model_validator(mode="after")
    def _has_one_warmup(self) -> Self:
        if self.warmup_epochs and self.warmup_steps:
            raise ValueError("warmup_epochs and warmup_steps are both set. Set only one of them")
        return self

    def warmup(self, steps_per_epoch: int) -> float:
        """Return the length of the warm-up in steps, whichever unit it was given in."""
        if self.warmup_steps:
            return self.warmup_steps
        return self.warmup_epochs * steps_per_epoch


class RunSettings(Settings):
    """The device, the numerical precision, logging and checkpoints.

    Attributes:
        device: The device to train on, such as `cpu`, `cuda:1`, `mps` or `xpu`. `auto` uses a CUDA GPU if
            there is one, and otherwise the CPU.
        precision: `fp32` trains in full precision, and `bf16` and `fp16` train in mixed precision. `auto`
            chooses `bf16` if the hardware supports it, `fp16` on older GPUs, and otherwise `fp32`.
        channels_last: With `true`, training uses the faster channels-last memory format if the network can
            run in it.
        compile: The `torch.compile` mode that compiles the augmentation, the network and the loss as one
            graph, or `false` for no compilation. `default` is the standard mode, `reduce-overhead` adds CUDA
            graphs, and `max-autotune` also searches for the fastest kernels. CUDA graphs are not used if
            `optim.accumulate` is above 1.
        log_every: The number of steps between lines of `metrics.jsonl`. Steps 100, 200 and 300 are always
            logged, so that a stalled run is detected early.
        checkpoint_every: The number of steps between checkpoints. A checkpoint is also saved after each
            epoch and at each validation.
        tensorboard: With `true`, the metrics are also written for TensorBoard, in the `tensorboard` subfolder
            of the run's folder. This needs the `tensorboard` extra.
        sync_batch_norm: With `true`, a multi-GPU run computes batch norm statistics over the images of all
            processes. This works only on GPUs.
    """

    device: str = "auto"
    precision: Precision = "auto"
    channels_last: bool = True
    compile: Literal[False, "default", "reduce-overhead", "max-autotune"] = False
    log_every: Count = 20
    checkpoint_every: Count = 2000
    tensorboard: bool = False
    sync_batch_norm: bool = False


class ValidationSettings(Settings):
    """Which benchmarks run during training, and how often.

    Attributes:
        benchmarks: A list of benchmarks. Each entry takes the keys of `vmffl eval` from `benchmark` to
            `frames`, and the benchmark's own options. Except for the `bin` benchmark, an entry without a
            `root` uses `data.root` and `data.aligned`.
        every_epochs: The number of epochs between validations. The last step is always validated.
        every_steps: The number of steps between validations. If it is set, it replaces
            `validation.every_epochs`; with `null`, that key applies.
        untrained: With `true`, the model is also validated before the first step.
        best: The name of a validation metric, such as `held_out_people/eer`. The model with the best value
            of this metric is saved as `best.safetensors`; with `null`, only the final model is saved. This
            key is not allowed in the confidence stage.
    """

    benchmarks: tuple[BenchmarkSettings, ...] = ()
    every_epochs: Count = 1
    every_steps: Count | None = None
    untrained: bool = False
    best: str | None = None

    @property
    def chooses_by_held_out_people(self) -> bool:
        """Whether `best` names a metric of the held-out identities."""
        return self.best is not None and self.best.startswith("held_out_people/")


class TrainConfig(Settings):
    """A complete training config: the top-level keys, and one attribute for each section.

    `load_config` reads one from a YAML file or a recipe. A config is immutable, and an unknown key is an
    error.

    Attributes:
        stage: What the run trains. `backbone` trains the network that computes the embeddings. `confidence`
            freezes the model that `init` names, and trains a head that predicts a confidence κ for each face.
        output: The run's folder, which receives the model, the checkpoint, the log and the report. In a YAML
            file or a recipe, the default is `runs/NAME`, where `NAME` is the file's name without its
            extension. It is not inherited through `extends`.
        seed: The random seed for the initial weights, the order of the images and the augmentation. It also
            seeds the global generators of Python, NumPy and PyTorch, which your own backbone or loss may use.
        init: The model to start from: `sface`, a model file or a run's folder. Its network and preprocessing
            replace those of a recipe. You can change `model.crop.detector` and `model.crop.face`. If you set
            any other key of `model`, it must agree with that model. With `null`, the network is created from
            the `model` section.
        data: The training images, and which of them are held out.
        augment: The random changes that are applied to the training images.
        model: The backbone, the crop and the preprocessing.
        loss: The loss and its options.
        teacher: The teacher model for knowledge distillation.
        optim: The optimiser, the batch size and the learning rate schedule.
        run: The device, the numerical precision, logging and checkpoints.
        validation: The benchmarks that run during training.
    """

    stage: Literal["backbone", "confidence"] = "backbone"
    output: AbsolutePath
    seed: Seed = 0
    init: ModelPath | None = None
    data: DataSettings = DataSettings()
    augment: AugmentSettings = AugmentSettings()
    model: ModelSettings = ModelSettings()
    loss: LossSettings = LossSettings()
    teacher: TeacherSettings = TeacherSettings()
    optim: OptimSettings = OptimSettings()
    run: RunSettings = RunSettings()
    validation: ValidationSettings = ValidationSettings()

    @model_validator(mode="after")
    def _sections_fit_together(self) -> Self:
        if self.stage == "confidence" and self.init is None:
            raise ValueError("the confidence stage needs a trained model. Add init=RUN/model.safetensors")
        if self.stage == "confidence" and self.validation.best:
            raise ValueError(
                "validation.best is for the backbone stage only, because a confidence head is not calibrated "
                "until the run ends. Set validation.best=null"
            )
        if self.stage == "confidence" and self.loss.options().get("label_noise"):
            raise ValueError(
                "loss.label_noise is for the backbone stage only, because the confidence stage has a loss of "
                "its own. To leave out the wrong labels of an earlier run, add data.exclude=RUN/findings.csv"
            )
        if self.optim.relative and self.optim.name != "adamw":
            raise ValueError(
                "optim.relative needs optim.name=adamw, because the size of AdamW's updates does not depend "
                "on the size of the gradient"
            )

        if self.loss.name == "triplet" and self.data.per_person < 2:
            raise ValueError(
                "the triplet loss needs several images of an identity in each batch. Add data.per_person=4"
            )
        samples_classes = self.loss.name == "vmf" and self.loss.sample_rate < 1
        if samples_classes and self.optim.name == "adamw":
            raise ValueError("loss.sample_rate below 1 needs optim.name=sgd or optim.name=muon")
        if self.model.members > 1 and (samples_classes or self.loss.shard):
            other_remedy = "" if self.init else ", or add model.members=1"
            raise ValueError(
                "loss.shard and loss.sample_rate are for a single network, but this model is an ensemble. "
                f"Unset them{other_remedy}"
            )

        has_teacher = self.teacher.model is not None
        if self.stage == "confidence" and (has_teacher or not self.loss.uses_labels):
            raise ValueError(
                "the confidence stage learns from identity labels, and cannot use a teacher. "
                "Remove teacher.model and loss.name=none"
            )
        if not has_teacher and not self.loss.uses_labels:
            raise ValueError(
                "with loss.name=none, the run can learn only from a teacher. "
                "Add teacher.model=sface, or name another model"
            )
        return self

    @property
    def has_only_built_in_parts(self) -> bool:
        """Whether the backbone and the loss are both vmffl's own, and not from timm or a plugin."""
        return is_described(self.model) and LOSSES.is_built_in(self.loss.name)

    def changes_since(self, earlier: Mapping[str, object], ignored: Collection[str]) -> list[str]:
        """Describe how this config differs from a stored one.

        Args:
            earlier: The values of the stored config, with a nested mapping for each section.
            ignored: The dotted keys, such as `optim.epochs`, and the sections whose changes do not count.

        Returns:
            One line for each changed key, with its earlier value and its present value.

        Raises:
            InputError: If `earlier` is not a valid config.
        """
        # Ignored sections are not validated, but a config can be invalid without `output` and `init`.
        relevant = {
            key: value for key, value in earlier.items() if key not in ignored or key in ("output", "init")
        }
        # Parsing gives its default to a key that is newer than the stored config.
        stored = self.parse(relevant, "the stored config")
        before = flattened(stored.model_dump(mode="json"))
        now = flattened(self.model_dump(mode="json"))
        if "optim.kappa_rate" not in flattened(earlier):  # The run is older than its recipe's value.
            ignored = [*ignored, "optim.kappa_rate"]

        changes = []
        for key in before | now:
            section = key.split(".")[0]
            if key in ignored or section in ignored:
                continue
            if before.get(key) != now.get(key):
                changes.append(f"{key} was {before.get(key)}, and is now {now.get(key)}")
        return changes
