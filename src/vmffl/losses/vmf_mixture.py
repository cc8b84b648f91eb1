"""The von Mises-Fisher mixture loss: Eq. 9 of Hasnat et al., arXiv:1706.04264."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from vmffl.devices.inference import evaluating
from vmffl.devices.torch_internals import assert_on_device
from vmffl.losses.fused import Classes, ReducedClasses, class_cosines, reduce_fused, reduce_plain
from vmffl.losses.label_noise import NoiseModel
from vmffl.losses.margins import Margin
from vmffl.vmf import split_direction
from vmffl.vmf.logit_scale import best_scale
from vmffl.vmf.normalizer import as_float_tensor

Reduction = Literal["mean", "sum", "none"]
# The learning rate of a learned κ, relative to that of the other parameters. Until the network has learned, a
# margin makes the loss fall with κ, so a faster rate can take κ towards zero and stop the learning.
_KAPPA_RATE = 0.1
_KAPPA_RATE_WITH_MARGIN = 1e-3
_SMALLEST_KAPPA = 1e-3  # A learned κ is kept at or above this.
_LARGEST_FITTED_KAPPA = 1e6
_CLASSES_IN_MEAN = 256  # A mean over all classes is estimated from at most this many.
_FIT_BLOCK_ROWS = 4096  # `fit_kappa` scores this many features at a time.


class VMFMixtureLoss(nn.Module):
    """The von Mises-Fisher (vMF) mixture loss (Hasnat et al., 2017, Eq. 9).

    It replaces a classifier's last linear layer and its `torch.nn.CrossEntropyLoss`. Each feature is
    normalised to a unit vector x, and each class j has a learned unit direction μ_j. For a feature of the
    class y, the loss is::

        −log(exp(κ μ_yᵀx) / Σ_j exp(κ μ_jᵀx))

    The class directions are parameters of this module. Pass its parameters to the optimiser, and move it to
    the same device as the network. Under autocast (mixed precision), its parameters and its result stay in
    float32.

    It works with `torch.compile(fullgraph=True)`, and as a loss in pytorch-metric-learning without a miner.
    To divide the classes among several GPUs, use `vmffl.losses.ShardedVMFMixtureLoss`.

    Args:
        in_features: The feature dimension d.
        num_classes: The number of classes. Labels run from 0 to `num_classes` − 1.
        kappa: The concentration κ, which all classes share. Other papers call it the scale s. None means
            √(d/2), which is the paper's best value of 16 at d = 512. That default is too small for features
            with only a few dimensions.
        learn_kappa: Make κ a parameter, with `kappa` as its initial value. Build the optimiser from
            `parameter_groups`, which gives κ a suitable learning rate and no weight decay.
        margin: A margin for the true class, such as `CosFace()` or `ArcFace()` from `vmffl.losses`. None
            means no margin.
        ignore_index: A label that contributes nothing to the loss or to the gradients.
        reduction: "mean" averages the losses of a batch, "sum" adds them, and "none" returns one loss for
            each feature.
        fused: Use the hand-written backward pass, which processes the classes in chunks. False uses ordinary
            autograd, which is slower, but has second derivatives and works with `torch.func`.
        chunk_size: The number of classes in one chunk of the fused implementation. None chooses a number that
            suits the device.
        check_labels: Raise an error if a label is out of range. On a GPU, the check synchronises with the
            device in every call.
        label_smoothing: The fraction of the target probability that is spread evenly over all classes, from 0
            to 1, as in `torch.nn.CrossEntropyLoss`.
        class_weight: A weight for the loss of each class, (num_classes,), like the `weight` argument of
            `torch.nn.CrossEntropyLoss`. None weights all classes equally.
        sub_centers: The number of directions for each class. Above 1, each class is an equal mixture of this
            many vMF distributions. The cosine of a class is then log(mean(exp(κ cos θ))) / κ over its
            directions, and `fused` has no effect.
        class_prior: A positive number for each class, (num_classes,), such as its number of training
            examples. The loss adds the log prior to the logits (logit adjustment; Menon et al., 2021), so
            that frequent classes do not dominate rare ones. The prior is saved in the state dict, and loading
            a state dict without one keeps it. None means a uniform prior.
        init_std: The standard deviation of a normal distribution from which the initial class weights are
            drawn. Shorter weight vectors change direction faster under SGD. None draws them uniformly, so
            that each vector has a length of about 1.
        label_noise: Estimate the share of wrong labels during training, and multiply each feature's loss by a
            weight from 0 to 1 that is low if its label seems wrong. See `noise_rate` and
            `wrong_label_probability`. It works best with a margin. In evaluation mode, the loss is not
            weighted and the estimate does not change. The estimate is saved in the state dict. With
            `torch.distributed`, all processes share it, so in training mode each one must call the loss.

    Attributes:
        weight: The class weights, (num_classes × sub_centers, d). The direction of a row is μ_j, and its
            length does not affect the value of the loss. The rows of one class are consecutive.

    Raises:
        ValueError: An argument is out of range, `class_weight` or `class_prior` does not have one number for
            each class, or `label_noise` is used with a single class.
        TypeError: `margin` is not a `Margin`, `label_noise` is not a bool, or `kappa` is a tensor that is not
            one constant number.

    Example:
        >>> import torch
        >>> from vmffl import VMFMixtureLoss, parameter_groups
        >>> network = torch.nn.Linear(20, 512)  # Any network that returns (N, 512) features.
        >>> loss = VMFMixtureLoss(in_features=512, num_classes=10)
        >>> optimizer = torch.optim.SGD(parameter_groups(network, loss, lr=0.1))
        >>> inputs, labels = torch.randn(8, 20), torch.randint(10, (8,))
        >>> optimizer.zero_grad()
        >>> loss(network(inputs), labels).backward()
        >>> optimizer.step()
        >>> loss.predict(network(inputs)).shape
        torch.Size([8])
        >>> float(loss.kappa)
        16.0
    """

    raw_kappa: Tensor
    class_weight: Tensor | None
    log_prior: Tensor | None
    _first_class = 0  # The class of the first row of `weight`. Only a shard starts elsewhere.

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        kappa: float | None = None,
        learn_kappa: bool = False,
        *,
        margin: Margin | None = None,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        fused: bool = True,
        chunk_size: int | None = None,
        check_labels: bool = True,
        label_smoothing: float = 0.0,
        class_weight: Tensor | Sequence[float] | None = None,
        sub_centers: int = 1,
        class_prior: Tensor | Sequence[float] | None = None,
        init_std: float | None = None,
        label_noise: bool = False,
    ) -> None:
        super().__init__()
        _check_positive("in_features", in_features)
        _check_positive("num_classes", num_classes)
        _check_positive("chunk_size", chunk_size)
        _check_positive("sub_centers", sub_centers)
        if isinstance(kappa, Tensor) and (kappa.numel() != 1 or kappa.requires_grad):
            raise TypeError(
                "kappa must be one constant number for all classes, not a tensor of shape "
                f"{tuple(kappa.shape)} with requires_grad={kappa.requires_grad}. To learn κ, pass its "
                "initial value and learn_kappa=True."
            )
        kappa = math.sqrt(in_features / 2) if kappa is None else float(kappa)
        if not 0 < kappa < math.inf:
            raise ValueError(f"kappa must be positive and finite, not {kappa}")
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
        if not isinstance(margin, Margin | None):
            raise TypeError(f"margin must be a Margin, such as vmffl.losses.CosFace(0.35), not {margin!r}")
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
        if init_std is not None and not 0 < init_std < math.inf:
            raise ValueError(f"init_std must be positive and finite, not {init_std}")
        if not isinstance(label_noise, bool):
            raise TypeError(f"label_noise must be True or False, not {label_noise!r}. The rate is estimated.")
        if label_noise and num_classes < 2:
            raise ValueError("label_noise needs at least two classes, to compare a label with another class")
        if class_weight is not None:
            class_weight = _one_for_each_class("class_weight", class_weight, num_classes)
        log_prior = None if class_prior is None else _log_prior(class_prior, num_classes)

        self.register_buffer("class_weight", class_weight)
        self.register_buffer("log_prior", log_prior)
        self.label_smoothing = label_smoothing
        self.sub_centers = sub_centers
        self.in_features = in_features
        self.num_classes = num_classes
        self.learn_kappa = learn_kappa
        self.margin = margin
        self.ignore_index = ignore_index
        self.reduction = reduction
        self.fused = fused
        self.chunk_size = chunk_size
        self.check_labels = check_labels
        self.init_std = init_std
        self.noise_model = NoiseModel(num_classes) if label_noise else None
        self.weight = nn.Parameter(self._initial_weight())
        if learn_kappa:
            self.raw_kappa = nn.Parameter(torch.tensor(kappa))
        else:
            self.register_buffer("raw_kappa", torch.tensor(kappa))

    def _initial_weight(self) -> Tensor:
        return self._filled_at_random(torch.empty(self.num_classes * self.sub_centers, self.in_features))

    def _filled_at_random(self, rows: Tensor, generator: torch.Generator | None = None) -> Tensor:
        if self.init_std is not None:
            return rows.normal_(std=self.init_std, generator=generator)
        bound = math.sqrt(3 / self.in_features)  # Caffe's "xavier" gives rows of about unit length.
        return rows.uniform_(-bound, bound, generator=generator)

    @property
    def kappa(self) -> Tensor:
        """The concentration κ, as a scalar tensor.

        A learned κ is the absolute value of its parameter and at least 0.001, so it stays positive.
        """
        if self.learn_kappa:
            return self.raw_kappa.abs().clamp_min(_SMALLEST_KAPPA)
        return self.raw_kappa

    @property
    def noise_rate(self) -> Tensor | None:
        """The estimated share of wrong labels as a scalar tensor, or None without `label_noise`.

        It is a moving average over about the last 400 training examples. It starts at 0.2, and means little
        until the network has learned most classes.
        """
        return None if self.noise_model is None else self.noise_model.rate

    def __setstate__(self, state: dict[str, object]) -> None:
        """Restore a pickled loss. One from an earlier release gets the defaults of the options it lacks."""
        super().__setstate__({"label_smoothing": 0.0, "sub_centers": 1, "init_std": None, **state})
        if "noise_model" not in self._modules:
            self.noise_model = None
        self._buffers.setdefault("class_weight", None)
        self._buffers.setdefault("log_prior", None)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """Keep the prior and the noise estimate if the state lacks them. torch passes a copy of the state."""
        if self.log_prior is not None:
            state_dict.setdefault(prefix + "log_prior", self.log_prior)
        if self.noise_model is not None:
            for name, tensor in self.noise_model.named_buffers(prefix + "noise_model"):
                state_dict.setdefault(name, tensor)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def logits(self, features: Tensor, *, with_prior: bool = False) -> Tensor:
        """Compute the logits κ μ_jᵀx of every class, without the margin.

        Args:
            features: The features, (..., d). They need not be normalised.
            with_prior: Add the log prior, as the loss does in training. Use True for test data whose class
                frequencies follow `class_prior`, and False if all classes are equally frequent or equally
                important. It has no effect without `class_prior`.

        Returns:
            The logits, (..., num_classes). Their softmax gives the class probabilities, which `fit_kappa` can
            calibrate.

        Raises:
            ValueError: The last dimension of `features` is not `in_features`.
            TypeError: The features are not floating-point numbers.
        """
        directions, _ = self._split(features)
        logits = self.kappa * class_cosines(directions, self.weight, self.kappa, self.sub_centers)
        class_count = logits.shape[1]
        if with_prior and self.log_prior is not None:
            own_classes = slice(self._first_class, self._first_class + class_count)
            logits = logits + self.log_prior[own_classes].to(logits.dtype)
        return logits.view(*features.shape[:-1], class_count)

    @torch.no_grad()
    def predict(self, features: Tensor, *, with_prior: bool = False) -> Tensor:
        """Predict the class of each feature.

        Args:
            features: The features, (..., d). They need not be normalised.
            with_prior: Take `class_prior` into account, as in `logits`.

        Returns:
            The index of the class with the largest logit, (...).
        """
        return self.logits(features, with_prior=with_prior).argmax(-1)

    @torch.no_grad()
    def wrong_label_probability(self, features: Tensor, labels: Tensor) -> Tensor:
        """Estimate the probability that each label is wrong. This needs `label_noise=True`.

        Call it on the training examples after training. A wrong label that the network has memorised looks
        right, and a very hard example can look wrong. The call does not change the estimate.

        Args:
            features: The features, (..., d). They need not be normalised.
            labels: The class index of each feature, (...).

        Returns:
            The probabilities, (...). They are 0 where the label is `ignore_index`.

        Raises:
            ValueError: The loss has no `label_noise`, a label is out of range, or the shapes do not match.

        Example:
            >>> import torch
            >>> from vmffl import VMFMixtureLoss
            >>> from vmffl.losses import CosFace
            >>> labels = torch.arange(600) % 10
            >>> features = torch.eye(16)[labels] + 0.1 * torch.randn(600, 16)
            >>> labels[:180] = (labels[:180] + 1 + torch.arange(180) % 9) % 10  # 30% are wrong.
            >>> loss = VMFMixtureLoss(16, 10, kappa=16, margin=CosFace(0.25), label_noise=True)
            >>> optimizer = torch.optim.SGD(loss.parameters(), lr=0.1)
            >>> for _ in range(100):
            ...     optimizer.zero_grad()
            ...     loss(features, labels).backward()
            ...     optimizer.step()
            >>> round(float(loss.noise_rate), 1)
            0.3
            >>> is_wrong = loss.wrong_label_probability(features, labels) > 0.5
            >>> bool(is_wrong[:180].sum() > 170), bool(is_wrong[180:].any())
            (True, False)
        """
        if self.noise_model is None:
            raise ValueError("wrong_label_probability needs a loss that was trained with label_noise=True")
        directions, labels, own_rows = self._whole_batch(features, labels)
        counted = labels != self.ignore_index
        log_odds = self.noise_model.log_odds(self._centred_cosines(directions, labels * counted))
        probabilities = torch.where(counted, (-log_odds).sigmoid(), 0)
        return probabilities[own_rows].view(features.shape[:-1])

    @torch.no_grad()
    def fit_kappa(self, features: Tensor, labels: Tensor, *, balanced: bool = False) -> float:
        """Calibrate the class probabilities by setting κ to its maximum-likelihood value.

        This is temperature scaling. A κ that works well for training seldom gives calibrated probabilities,
        so call this after training, before you use the softmax of `logits`. It ignores the margin, label
        smoothing and `class_weight`.

        If all N labels are predicted correctly, the likelihood has no maximum. κ is then set so that the mean
        error probability is about 1 / (2N).

        Args:
            features: The features of held-out examples, which were not used for training, (..., d).
            labels: The class index of each feature, (...).
            balanced: True means that all classes are equally frequent in these examples. False means that
                their frequencies follow `class_prior`. It has no effect without `class_prior`.

        Returns:
            The new value of κ.

        Raises:
            ValueError: A feature is not finite, every label is `ignore_index`, a label is out of range, or
                the shapes do not match.

        Example:
            >>> import torch
            >>> from vmffl import VMFMixtureLoss
            >>> loss = VMFMixtureLoss(in_features=2, num_classes=2)
            >>> loss.fit_directions(torch.eye(2), torch.tensor([0, 1]))  # This stands in for training.
            >>> features = torch.tensor([[1.0, 0.0]] * 4)
            >>> labels = torch.tensor([0, 0, 0, 1])  # The prediction, class 0, is right 75% of the time.
            >>> round(loss.fit_kappa(features, labels), 1)
            1.1
            >>> round(loss.logits(features).softmax(-1)[0, 0].item(), 2)
            0.75
        """
        directions, labels, _ = self._whole_batch(features, labels)
        counted = labels != self.ignore_index
        is_broken = counted & ~directions.isfinite().all(1)
        if is_broken.any():
            raise ValueError(f"row {int(is_broken.nonzero()[0])} of the features is not finite")
        if not counted.any():
            raise ValueError("fit_kappa needs at least one feature whose label is not ignored")
        direction_blocks = directions[counted].split(_FIT_BLOCK_ROWS)
        label_blocks = labels[counted].split(_FIT_BLOCK_ROWS)
        log_prior = None if balanced else self._log_prior_like(directions)

        def summed_loss(value: float) -> float:
            kappa = directions.new_tensor(value)
            total = 0.0
            for block, block_labels in zip(direction_blocks, label_blocks, strict=True):
                reduced = self._reduce_classes(block, kappa, block_labels, log_prior)
                true_logit = _true_logit(kappa * reduced.true_cosine, log_prior, block_labels)
                log_likelihoods = F.logsigmoid(true_logit - reduced.others_logsumexp)
                total -= float(log_likelihoods.cpu().double().sum())
            return total

        with evaluating(self):  # In training mode, a sharded loss may use only a sample of the classes.
            self.raw_kappa.fill_(best_scale(summed_loss, _SMALLEST_KAPPA, _LARGEST_FITTED_KAPPA))
        return float(self.kappa)

    @torch.no_grad()
    def fit_directions(self, features: Tensor, labels: Tensor) -> None:
        """Set the direction of each class to the mean direction of its features.

        That is the maximum-likelihood direction. Call this before you fine-tune a trained network, so that
        random class directions do not damage it. A class that does not occur in `labels` keeps its direction.

        Args:
            features: The features, (..., d). They are normalised before they are averaged.
            labels: The class index of each feature, (...). Features with the label `ignore_index` are
                skipped.

        Raises:
            ValueError: `sub_centers` is above 1, a label is out of range, or the shapes do not match.
        """
        if self.sub_centers > 1:
            raise ValueError(
                "fit_directions sets one direction for each class, so it does not work with sub_centers "
                "above 1"
            )
        directions = self._split(features)[0]
        labels = self._checked_labels(labels, features)
        rows = labels - self._first_class
        counted = (labels != self.ignore_index) & (rows >= 0) & (rows < len(self.weight))
        sums = directions.new_zeros(self.weight.shape).index_add_(0, rows[counted], directions[counted])
        means, lengths = split_direction(sums)
        self.weight.copy_(torch.where(lengths[:, None] > 0, means, self.weight))

    def forward(
        self,
        features: Tensor,
        labels: Tensor,
        indices_tuple: object = None,
        ref_emb: object = None,
        ref_labels: object = None,
    ) -> Tensor:
        """Compute the loss of a batch.

        Args:
            features: The features, (..., d). They need not be normalised.
            labels: The class index of each feature, (...), or its class probabilities, (..., num_classes), as
                mixup produces them. A NumPy array or a list also works. Probabilities cannot be used with a
                margin or with `label_noise`, and do not use the fused implementation.
            indices_tuple: It must be None. It exists for compatibility with pytorch-metric-learning.
            ref_emb: It must be None, like `indices_tuple`.
            ref_labels: It must be None, like `indices_tuple`.

        Returns:
            The loss as a scalar tensor. With `reduction="none"`, the loss of each feature, (...).

        Raises:
            ValueError: A shape is wrong, a label is out of range, probabilities are used with a margin or
                with `label_noise`, or one of the last three arguments is not None.
            TypeError: The features are not floating-point numbers, or the class indices are not integers.
        """
        self._refuse_mining(indices_tuple, ref_emb, ref_labels)
        if are_probabilities(labels, features):
            loss = self._loss_on_probabilities(as_labels(labels), features)
        else:
            directions, norms = self._split(features)
            loss = self._loss_on_labels(directions, norms, self._checked_labels(labels, features))
        return loss.view(features.shape[:-1]) if self.reduction == "none" else loss

    def _refuse_mining(self, *mining_arguments: object) -> None:
        if any(argument is not None for argument in mining_arguments):
            raise ValueError(
                "VMFMixtureLoss compares each feature with the classes, so it cannot use indices_tuple, "
                "ref_emb or ref_labels. Call it without a miner and without reference embeddings."
            )

    def _loss_on_labels(self, directions: Tensor, norms: Tensor, labels: Tensor) -> Tensor:
        counted = labels != self.ignore_index
        # An ignored label need not be a valid index, so it reads class 0. Its loss is dropped below.
        valid_labels = labels * counted
        kappa = self.kappa.to(directions.dtype)
        log_prior = self._log_prior_like(directions)
        cosine, others_logsumexp, smoothing = self._reduce_classes(directions, kappa, labels, log_prior)
        with_margin = cosine if self.margin is None else self.margin(cosine, norms, counted)
        true_logit = _true_logit(kappa * with_margin, log_prior, valid_labels)
        # The softmax of the true class is the sigmoid of its logit minus the others' log-sum-exp.
        cross_entropy = -F.logsigmoid(true_logit - others_logsumexp)

        if self.class_weight is None:
            face_weights = counted
            losses = cross_entropy
        else:
            face_weights = counted * self.class_weight[valid_labels].to(kappa.dtype)
            losses = face_weights * cross_entropy

        if smoothing is not None:
            # This is Σ_j w_j (log Σ exp − logit_j) over all classes, with the margin in the true logit.
            cosine_sum = smoothing.cosine_sum + face_weights * (with_margin - cosine)
            logit_sum = kappa * cosine_sum + smoothing.log_prior_sum
            all_logsumexp = cross_entropy + true_logit
            all_classes_loss = smoothing.weight_sum * all_logsumexp - logit_sum
            losses = losses.lerp(all_classes_loss / smoothing.class_count, self.label_smoothing)

        regularizer = None if self.margin is None else self.margin.norm_regularizer(norms)
        if regularizer is not None:
            losses = losses + face_weights * regularizer

        if self.noise_model is not None and self.training:
            with torch.no_grad():
                classes = torch.stack([valid_labels, self.noise_model.other_classes(valid_labels)])
                cosines, other_cosines = self._centred_cosines(directions, classes)
                label_weights = self.noise_model(
                    cosines, other_cosines, valid_labels, counted, self._sum_over_batch_parts
                )
            losses = losses * label_weights

        losses = torch.where(counted, losses, 0)
        if self.reduction == "none":
            return losses
        if self.reduction == "sum":
            return losses.sum()
        return losses.sum() / face_weights.sum()

    def _loss_on_probabilities(self, probabilities: Tensor, features: Tensor) -> Tensor:
        shape = (*features.shape[:-1], self.num_classes)
        if probabilities.shape != shape:
            raise ValueError(f"probabilities must have shape {shape}, not {tuple(probabilities.shape)}")
        if self.margin is not None:
            raise ValueError(
                "a margin needs one true class for each feature, not class probabilities. For mixup, compute "
                "the loss for each of the two labels, and mix the two losses."
            )
        if self.noise_model is not None:
            raise ValueError(
                "label_noise judges one label for each feature, so it cannot use class probabilities. Pass "
                "class indices, or set label_noise=False."
            )
        logits = self.logits(features, with_prior=True).reshape(-1, self.num_classes)
        class_weight = None if self.class_weight is None else self.class_weight.to(logits)
        targets = probabilities.reshape(logits.shape).to(logits)
        return F.cross_entropy(
            logits, targets, class_weight, reduction=self.reduction, label_smoothing=self.label_smoothing
        )

    def _log_prior_like(self, directions: Tensor) -> Tensor | None:
        return None if self.log_prior is None else self.log_prior.to(directions.dtype)

    def _reduce_classes(
        self, directions: Tensor, kappa: Tensor, labels: Tensor, log_prior: Tensor | None
    ) -> ReducedClasses:
        return self._reduce(directions, Classes(self.weight, self.class_weight, log_prior), kappa, labels)

    def _reduce(self, directions: Tensor, classes: Classes, kappa: Tensor, labels: Tensor) -> ReducedClasses:
        """Reduce `classes`, which may be a shard or a sample. `labels` index those classes."""
        has_smoothing = self.label_smoothing > 0
        if self.fused and self.sub_centers == 1:
            return reduce_fused(directions, classes, kappa, labels, has_smoothing, self.chunk_size)
        cosines = class_cosines(directions, classes.weight, kappa, self.sub_centers)
        return reduce_plain(cosines, classes, kappa, labels, has_smoothing)

    def _centred_cosines(self, directions: Tensor, classes: Tensor) -> Tensor:
        """Return each direction's (N, d) cosine with one class (..., N), less its mean cosine with all.

        The softmax ignores that mean, so with few classes it can vary far more than the differences do. A
        shard returns the part that its own classes contribute.
        """
        weight = self.weight.unflatten(0, (-1, self.sub_centers))
        rows = classes - self._first_class
        nearest = rows.clamp(0, len(weight) - 1)
        class_directions = F.normalize(weight[nearest].to(directions.dtype), dim=-1)
        by_sub_center = (class_directions * directions[:, None]).sum(-1)
        cosines = by_sub_center.amax(-1) * (nearest == rows)

        stride = math.ceil(self.num_classes / _CLASSES_IN_MEAN)
        first_row = -self._first_class % stride  # The sample is the same however the classes are sharded.
        sample = F.normalize(weight[first_row::stride].to(directions.dtype), dim=-1)
        centre = sample.mean(1).sum(0) / math.ceil(self.num_classes / stride)
        return cosines - (directions * centre).sum(1)

    def _sum_over_batch_parts(self, tensor: Tensor) -> Tensor:
        """Add up a statistic of this process's examples over all processes."""
        return summed(tensor)

    def _whole_batch(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, slice]:
        """Return the directions and labels of all processes that share the classes, and this one's rows."""
        return self._split(features)[0], self._checked_labels(labels, features), slice(None)

    def _split(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Check the features, and return their directions (N, d) and lengths (N,)."""
        if not isinstance(features, Tensor):
            raise TypeError(f"features must be a torch.Tensor, not {type(features).__name__}")
        if features.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"features must have shape (..., in_features={self.in_features}), not {tuple(features.shape)}"
            )
        if not features.is_floating_point():
            raise TypeError(f"features must be floats, not {features.dtype}")
        rows = features if features.dim() == 2 else features.reshape(-1, self.in_features)
        return split_direction(rows.to(torch.promote_types(rows.dtype, self.weight.dtype)))

    def _checked_labels(self, labels: Tensor, features: Tensor) -> Tensor:
        """Check the labels, and return them as (N,) int64 on the features' device."""
        labels = as_labels(labels)
        if labels.is_floating_point() or labels.dtype == torch.bool:
            raise TypeError(f"labels must be integer class numbers, not {labels.dtype}")
        if labels.shape != features.shape[:-1]:
            raise ValueError(
                f"labels must have shape {tuple(features.shape[:-1])} like the features, not "
                f"{tuple(labels.shape)}"
            )
        labels = labels.flatten().to(features.device, torch.long)
        if self.check_labels:
            is_wrong = ((labels < 0) | (labels >= self.num_classes)) & (labels != self.ignore_index)
            problem = f"is out of range: num_classes={self.num_classes} allows 0 to {self.num_classes - 1}"
            if torch.compiler.is_compiling():  # Reading a value on the host would break the graph.
                assert_on_device(~is_wrong.any(), f"a label {problem}")
            elif is_wrong.any():
                raise ValueError(f"label {labels[is_wrong][0].item()} {problem}")
        return labels

    def parameter_groups(self, lr: float, kappa_rate: float | None = None) -> list[dict[str, Any]]:
        """Build the optimiser's parameter groups for this loss alone. See `vmffl.parameter_groups`.

        Args:
            lr: The learning rate of the class weights.
            kappa_rate: The learning rate of a learned κ, as a fraction of `lr`. None chooses it.

        Returns:
            The parameter groups. The second one holds κ, and exists only if κ is learned.
        """
        return parameter_groups(self, lr=lr, kappa_rate=kappa_rate)

    def extra_repr(self) -> str:
        """Describe the loss for `repr`."""
        return (
            f"in_features={self.in_features}, num_classes={self.num_classes}, learn_kappa={self.learn_kappa}"
        )


def summed(tensor: Tensor) -> Tensor:
    """Return the sum of `tensor` over the processes of `torch.distributed`, without a gradient."""
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def as_labels(labels: object) -> Tensor:
    """Return labels as a tensor. They may be a NumPy array or a list."""
    if isinstance(labels, Tensor):
        return labels
    try:
        return torch.from_numpy(np.array(labels))
    except (TypeError, ValueError):
        raise TypeError(
            f"labels must be integer class numbers, not {labels!r:.60}. To number names, use "
            "numpy.unique(names, return_inverse=True)."
        ) from None


def are_probabilities(labels: Tensor, features: Tensor) -> bool:
    """Return whether `labels` holds class probabilities, rather than one class for each feature."""
    labels = as_labels(labels)
    return labels.is_floating_point() and labels.dim() == features.ndim


def _check_positive(name: str, size: int | None) -> None:
    if size is not None and size < 1:
        raise ValueError(f"{name} must be positive, not {size}")


def _one_for_each_class(name: str, values: Tensor | Sequence[float], num_classes: int) -> Tensor:
    tensor = as_float_tensor(values).detach().clone()
    if tensor.shape != (num_classes,):
        raise ValueError(f"{name} must have shape ({num_classes},), not {tuple(tensor.shape)}")
    return tensor


def _log_prior(class_prior: Tensor | Sequence[float], num_classes: int) -> Tensor:
    """Check a prior, and return the logarithms of the probabilities that are proportional to it."""
    prior = _one_for_each_class("class_prior", class_prior, num_classes)
    is_valid = prior.isfinite() & (prior > 0)
    if not is_valid.all():
        first = int(is_valid.logical_not().nonzero()[0])
        raise ValueError(
            f"class_prior must be positive and finite, but is {prior[first]:g} for class {first}"
        )
    return prior.log().log_softmax(0)


def _true_logit(scaled_cosine: Tensor, log_prior: Tensor | None, labels: Tensor) -> Tensor:
    """Return the logit of each face's true class, from κ times its cosine. Every label must be a class."""
    if log_prior is None:
        return scaled_cosine
    return scaled_cosine + log_prior[labels]


def parameter_groups(*modules: nn.Module, lr: float, kappa_rate: float | None = None) -> list[dict[str, Any]]:
    """Build an optimiser's parameter groups, with a separate group for a learned κ.

    With `learn_kappa=True`, the κ of a `VMFMixtureLoss` needs a learning rate of its own, and no weight
    decay. This function sets both. It also works if no κ is learned.

    A scheduler that sets the same learning rate for every group cancels the difference. For example, give
    `OneCycleLR` a list as `max_lr`, with one learning rate for each group.

    Args:
        *modules: The modules to train, usually the network and the loss. A loss may also be nested inside
            another module. A parameter that several modules share is listed once.
        lr: The learning rate of all parameters except κ.
        kappa_rate: The learning rate of a learned κ, as a fraction of `lr`. None means 0.1, or the paper's
            0.001 if the loss has a margin, which drives a faster κ to zero at the start of training. Adam
            changes κ by at most about its learning rate in a step, so it needs a larger fraction, such as 10,
            to move κ in a few hundred steps.

    Returns:
        A list to pass as the first argument of a `torch.optim` optimiser. The first group has all parameters
        except κ. The second group has every learned κ, and exists only if there is one.

    Example:
        >>> import torch
        >>> from vmffl import VMFMixtureLoss, parameter_groups
        >>> network = torch.nn.Linear(20, 128)
        >>> loss = VMFMixtureLoss(128, 10, learn_kappa=True)
        >>> optimizer = torch.optim.SGD(parameter_groups(network, loss, lr=0.1), weight_decay=5e-4)
        >>> [(round(group["lr"], 4), group["weight_decay"]) for group in optimizer.param_groups]
        [(0.1, 0.0005), (0.01, 0.0)]
    """
    together = nn.ModuleList(modules)  # It lists a shared module or parameter only once.
    learners = [
        module for module in together.modules() if isinstance(module, VMFMixtureLoss) and module.learn_kappa
    ]
    if kappa_rate is None:
        has_margin = any(loss.margin is not None for loss in learners)
        kappa_rate = _KAPPA_RATE_WITH_MARGIN if has_margin else _KAPPA_RATE
    kappas = [loss.raw_kappa for loss in learners]
    kappa_ids = {id(kappa) for kappa in kappas}
    others = [parameter for parameter in together.parameters() if id(parameter) not in kappa_ids]
    groups = [{"params": others, "lr": lr}]
    if kappas:
        groups.append({"params": kappas, "lr": lr * kappa_rate, "weight_decay": 0.0})
    return groups
