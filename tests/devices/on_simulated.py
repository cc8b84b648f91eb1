"""An accelerator must give the CPU's answers. `test_simulated.py` runs this in a process of its own."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torchgen
import yaml
from devices.simulated import DEVICE, NAME, state
from helpers import made_up_faces, photograph, read_json, records, save, tiny_run, tiny_student, weights

import vmffl
from vmffl import FaceModel, VMFMixtureLoss, losses, vmf
from vmffl.backbones.factory import BackboneSettings, create_backbone
from vmffl.devices.hardware import has_float64
from vmffl.embeddings import Embeddings
from vmffl.losses.factory import LOSSES, MARGINS
from vmffl.training.step import Stepper

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


@pytest.fixture(params=[True, False], ids=["float64", "no float64"])
def _each_kind(request, monkeypatch):
    monkeypatch.setattr(state, "has_float64", request.param)
    has_float64.cache_clear()


each_kind = pytest.mark.usefixtures("_each_kind")


@pytest.fixture
def waits_by_step(monkeypatch):
    """What the host waited for in each training step on the device."""
    found = []
    step = Stepper.__call__

    def watched(self, *arguments):
        state.waits.clear()
        loss = step(self, *arguments)
        if self.device == DEVICE:
            found.append(list(state.waits))
        return loss

    monkeypatch.setattr(Stepper, "__call__", watched)
    return found


@pytest.fixture(scope="module")
def on_cpu():
    """Each piece of work is done on the CPU only once, for both kinds of device."""
    answers = {}

    def answer(key, work):
        if key not in answers:
            answers[key] = work("cpu")
        return answers[key]

    return answer


def compare(request, on_cpu, work, **tolerance):
    expected = on_cpu(re.sub("(no )?float64", "", request.node.name), work)
    state.waits.clear()
    found = work(NAME)
    assert state.waits, "no result came from the device"
    torch.testing.assert_close(found, expected, **tolerance)


SMOOTH = "model.backbone.batch_norm=none", "optim.lr=0.01", "data.workers=0", "run.precision=fp32"
TRAININGS = {
    **{name: [f"loss={{name: {name}}}"] for name in LOSSES if name not in ("none", "vmf")},
    "triplet": ["loss={name: triplet}", "data.per_person=3", "optim.batch_size=12"],
    **{name: [f"loss={{margin: {name}{', m: 2' if name == 'multiplier' else ''}}}"] for name in MARGINS},
    "vmf": [
        "loss={learn_kappa: true, class_prior: true, label_smoothing: 0.1, sub_centers: 2, label_noise: true}"
    ],
    "sharded": ["loss.shard=true", "optim.accumulate=2", "optim.clip=1", "optim.ema=0.5"],
    "adamw": ["optim.name=adamw", "optim.lr=0.0001", "augment.degrade=0.5"],
    "muon": ["optim.name=muon", "model.members=2", "model.backbone.batch_norm=all"],
    "sampled": ["loss.sample_rate=0.6", "loss.label_noise=true", "optim.batch_size=3"],
    "fp16": ["run.precision=fp16", "optim.lr=0.0001"],
}


def trained_on(cli, device, arguments, steps=2):
    cli(*arguments, f"run.device={device}", f"output={device}", f"optim.max_steps={steps}", "--resume")
    losses = [record["loss"] for record in records(device) if record.get("loss") is not None]
    return weights(device, "model"), losses


@each_kind
@pytest.mark.parametrize("training", TRAININGS)
def test_training(request, cli, crops, on_cpu, waits_by_step, training):
    arguments = tiny_run(crops, *SMOOTH, *TRAININGS[training])
    tolerance = 1e-2 if training == "fp16" else 2e-4
    compare(
        request, on_cpu, lambda device: trained_on(cli, device, arguments), atol=tolerance, rtol=tolerance
    )
    assert waits_by_step == [[], []]


@each_kind
def test_a_resume(request, cli, crops, on_cpu):
    arguments = tiny_run(crops, *SMOOTH, "data.held_out=0.2", "model.backbone.dropout=0.2", "data.workers=1")

    def work(device):
        if device == NAME:
            trained_on(cli, device, arguments)
        return trained_on(cli, device, arguments, steps=4)[0]

    compare(request, on_cpu, work, atol=2e-4, rtol=2e-4)


@each_kind
@pytest.mark.parametrize("stage", ["confidence", "distillation", "distillation from ONNX"])
def test_a_later_stage(request, cli, trained, many_crops, on_cpu, waits_by_step, stage):
    if stage == "confidence":
        data = f"data={{root: {many_crops}, aligned: true, held_out_people: 0.3, workers: 0}}"
        arguments = ["train", "--config", "confidence", f"init={trained}", data, "optim.batch_size=16"]
    else:
        teacher = (
            trained if stage == "distillation" else Path(__file__).parents[1] / "stored/2a69c62/model.onnx"
        )
        arguments = ["train", "--config", "distill", *tiny_student(many_crops, teacher), *SMOOTH]
    arguments.append("run.precision=fp32")
    compare(request, on_cpu, lambda device: trained_on(cli, device, arguments), atol=1e-3, rtol=1e-3)
    assert waits_by_step == [[], []]


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_fused_optimisers_that_refuse_a_scale_as_on_mps(request, cli, crops, on_cpu, monkeypatch, name):
    monkeypatch.setattr(state, "fused_steps_take_a_scale", False)
    arguments = tiny_run(crops, *SMOOTH, f"optim.name={name}", "optim.lr=0.001", "optim.clip=0.01")
    compare(request, on_cpu, lambda device: trained_on(cli, device, arguments), atol=1e-6, rtol=1e-4)


@each_kind
def test_embedding_photographs(request, cli, confident, orl, on_cpu):
    for person in 31, 32:
        save(f"photos/{person}.png", photograph(orl, person))

    def work(device):
        cli("embed", "photos", "--model", confident, "--device", device, "--output", f"{device}.npz")
        return Embeddings.load(f"{device}.npz").arrays()

    compare(request, on_cpu, work, atol=1e-4, rtol=1e-3)


@each_kind
def test_commands(request, cli, trained, many_crops, on_cpu):
    def work(device):
        FaceModel.load(trained, "cpu").save(model := f"{device}.safetensors")
        options = "--model", model, "--aligned", "--device", device
        cli("calibrate", many_crops, *options)
        cli("eval", "folder", "--root", many_crops, *options, "--score", "mls", "--json", "eval.json")
        probe = min(many_crops.glob("*/*"))
        identified = [
            yaml.safe_load(
                cli("identify", probe, "--gallery", many_crops, *options, "--score", score, "--json").out
            )
            for score in ("cosine", "mls")
        ]
        tables = []
        for command in "cluster", "audit":
            cli(command, many_crops, *options, "--threshold", 0.9, "--output", f"{command}.csv")
            tables.append(
                [
                    line.rstrip("-.0123456789") if command == "audit" else line
                    for line in Path(f"{command}.csv").read_text().split()
                ]
            )
        card = FaceModel.load(model, "cpu").card
        matches = [match for (result,) in identified for match in result["matches"]]
        numbers = [
            card.length_kappa.length,
            *card.likelihood_ratio.slopes,
            read_json("eval.json")["auc"],
            *(match[key] for match in matches for key in ("score", "log10_lr")),
        ]
        return torch.tensor(numbers), torch.tensor(
            list(repr([tables, [match["person"] for match in matches]]).encode())
        )

    compare(request, on_cpu, work, atol=2e-3, rtol=2e-3)


@each_kind
def test_the_mutual_likelihood_of_a_search_keeps_its_precision():
    faces = made_up_faces([1] * 300, 512)
    found, expected = (
        [
            match.score
            for result in vmffl.Gallery(faces, device).search(faces.take([0, 9]), score="mls", threshold=0)
            for match in result.matches
        ]
        for device in (NAME, "cpu")
    )
    np.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("name", ["res27", "casianet", "iresnet18", "mobilefacenet"])
def test_a_backbone(name):
    def work(device):
        torch.manual_seed(0)
        network = create_backbone(BackboneSettings(name=name), (3, 32, 32)).eval().to(device)
        images = directions(2, 3, 32, 32).to(device).requires_grad_()
        features = network(images)
        return features.detach().cpu(), torch.autograd.grad(features.sum(), images)[0].cpu()

    torch.testing.assert_close(work(NAME), work("cpu"), atol=1e-3, rtol=1e-3)


def directions(*shape, seed=0):
    return vmf.split_direction(torch.randn(shape, generator=torch.Generator().manual_seed(seed)))[0]


def sampled(mu, kappa):
    torch.manual_seed(0)
    return vmf.VonMisesFisher(mu, kappa).rsample()


FUNCTIONS = {
    "log_normalizer": lambda mu, kappa: vmf.log_normalizer(kappa, 512),
    "mean_resultant_length": lambda mu, kappa: vmf.mean_resultant_length(kappa, 3),
    "estimate_kappa": lambda mu, kappa: vmf.estimate_kappa(kappa / (kappa + 300), 512),
    "log_prob": lambda mu, kappa: vmf.VonMisesFisher(mu, kappa).log_prob(mu.roll(1, 0)),
    "log_prob at the mode": lambda mu, kappa: vmf.VonMisesFisher(mu, kappa).log_prob(mu),
    "entropy": lambda mu, kappa: vmf.VonMisesFisher(mu, kappa).entropy(),
    "mean": lambda mu, kappa: vmf.VonMisesFisher(mu, kappa).mean,
    "kl": lambda mu, kappa: torch.distributions.kl_divergence(
        vmf.VonMisesFisher(mu, kappa), vmf.VonMisesFisher(mu, 2 * kappa)
    ),
    "mls": lambda mu, kappa: vmf.mutual_likelihood_score(mu, kappa, mu.roll(1, 0), 50.0),
    "mls from a cosine": lambda mu, kappa: vmf.mutual_likelihood_from_cosine(
        mu[:, 0], kappa, kappa.flip(0), 512
    ),
    "fused direction": lambda mu, kappa: vmf.fuse(mu, kappa)[0],
    "fused kappa": lambda mu, kappa: vmf.fuse(mu, kappa)[1],
    "confidence_loss": lambda mu, kappa: losses.confidence_loss(kappa, 0.7 + mu[:, 0], 512),
}


@each_kind
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_and_its_gradient(name):
    def work(device):
        kappa = torch.logspace(-1, 6, 8).to(device).requires_grad_()
        values = FUNCTIONS[name](directions(8, 512).to(device), kappa)
        assert values.device == kappa.device
        (gradient,) = torch.autograd.grad(values.sum(), kappa)
        return values.detach().cpu().float(), gradient.cpu()

    torch.testing.assert_close(work(NAME), work("cpu"), atol=3e-7, rtol=1e-6)


@each_kind
def test_samples_have_the_expected_mean_and_gradient():
    kappa = torch.tensor(20.0).to(NAME).requires_grad_()
    mu = directions(8).to(NAME)
    mean_cosine = (vmf.VonMisesFisher(mu, kappa).rsample([4000]) @ mu).mean()
    expected = vmf.mean_resultant_length(kappa, 8)
    assert mean_cosine.item() == pytest.approx(expected.item(), abs=0.01)
    found, wanted = (torch.autograd.grad(value, kappa)[0].item() for value in (mean_cosine, expected))
    assert found == pytest.approx(wanted, rel=0.1)


@each_kind
def test_the_estimators_take_the_devices_tensors():
    rows = directions(60, 8)
    labels = torch.arange(60) % 3
    for fit in (
        lambda rows, labels: vmf.VMFClassifier().fit(rows, labels),
        lambda rows, _: vmf.VMFMixture(2, random_state=0).fit(rows),
    ):
        np.testing.assert_allclose(fit(rows.to(NAME), labels.to(NAME)).kappas_, fit(rows, labels).kappas_)


@each_kind
@pytest.mark.parametrize("margin", [None, losses.ArcFace])
def test_the_loss_in_a_users_own_loop(margin):
    def work(device):
        torch.manual_seed(0)
        loss = VMFMixtureLoss(16, 5000, margin=margin and margin(), learn_kappa=True, check_labels=False).to(
            device
        )
        features = directions(12, 16).to(device).requires_grad_()
        labels = torch.tensor([-100, *range(11)]).to(device)
        state.waits.clear()
        value = loss(features, labels)
        value.backward()
        assert not state.waits
        results = [value, features.grad, *(parameter.grad for parameter in loss.parameters())]
        loss.fit_directions(features, labels)
        return [result.detach().cpu() for result in results], loss.fit_kappa(features, labels)

    torch.testing.assert_close(work(NAME), work("cpu"), atol=1e-4, rtol=1e-3)


def test_every_operator_so_far_has_a_kernel_for_mps():
    """It reads PyTorch's own table of kernels, and so cannot see the limits inside a kernel."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    table = {
        entry["func"].partition("(")[0]: entry for entry in yaml.load(path.read_bytes(), yaml.CSafeLoader)
    }

    def has_kernel(name):
        entry = table[name]
        backends = set(re.findall(r"\w+", " ".join(entry.get("dispatch", []))))
        if "structured_delegate" in entry and "MPS" not in backends:
            return has_kernel(entry["structured_delegate"])
        is_only_sparse = "SparseMPS" in backends and "CPU" not in backends
        return not backends or is_only_sparse or "MPS" in backends or "Composite" in str(backends)

    names = {operator.name().removeprefix("aten::") for operator in state.operators}
    assert "convolution" in names
    assert not has_kernel("mkldnn_max_pool2d")
    assert not {"_adaptive_avg_pool2d", "adaptive_max_pool2d"} & names  # MPS needs sizes that divide evenly.
    assert [name for name in sorted(names & table.keys()) if not has_kernel(name)] == []
