"""The README's and the docs' examples, run on miniature data with training cut short."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import layouts
import pytest
from helpers import REPOSITORY, TINY, photograph, save, write

from vmffl.backbones import BACKBONES
from vmffl.losses.factory import LOSSES, MARGINS
from vmffl.plugins import load_plugins
from vmffl.study import load_study
from vmffl.training import TrainConfig

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS.glob("*/*.md"))]
BLOCK = re.compile(r"^```(sh|python|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)
BRIEFLY = ["optim.max_steps=2", "optim.batch_size=16", "data.min_images=2"]


@pytest.fixture(scope="module")
def data(tmp_path_factory, orl):
    """What the examples name. It is made once, so that its crops are cached once."""
    root = tmp_path_factory.mktemp("docs")
    for folder, people in ("photos", range(1, 21)), ("other-people", range(21, 25)), ("gallery", (25, 26)):
        for person in people:
            shutil.copytree(
                orl / f"train/s{person}", root / f"{folder}/s{person}", ignore=lambda _, names: names[5:]
            )
    for name, number in ("a.jpg", 1), ("b.jpg", 2):
        save(root / name, photograph(orl, 31, number))
    lfw = root / "data/lfw"
    for name, person in layouts.lfw(lfw).people.items():
        save(lfw / "lfw" / name, photograph(orl, 31 + person % 10, int(name[-5]) + 2 * (person // 10)))
    write(lfw / "pairsDevTest.txt", ["4", *(lfw / "pairs.txt").read_text().splitlines()[1:9]])
    write(lfw / "peopleDevTrain.txt", [f"P_{person}\t2" for person in range(4, 12)])
    write(lfw / "peopleDevTest.txt", [f"P_{person}\t2" for person in range(4)])
    write(root / "test-people.txt", ["s1"])
    write(root / "groups.csv", ["name,camera", "s21,door", "s22,door", "s23,lobby", "s24,lobby"])
    write(
        root / "clean_list.txt",
        [f"{p.parent.name}/{p.name} {p.parent.name[1:]}" for p in root.glob("photos/*/*")],
    )
    for name in "msceleb", "casia":
        (root / "data" / name).symlink_to(root / "photos")
    return root


def run_line(cli, line):
    words = shlex.split(line, comments=True)
    for script in re.findall(r"scripts/[\w./-]+", line):  # tests/test_scripts.py runs them
        assert (REPOSITORY / script).exists()
    if words[0] == "torchrun":  # tests/training/test_distributed.py has real processes
        words = words[words.index("vmffl") :]
    if words[0] != "vmffl":
        return
    if words[1] == "--plugin":
        load_plugins([words.pop(2)])
        del words[1]
    if words[1] == "study":
        assert load_study(words[3], overrides=[word for word in words[4:] if "=" in word])
    elif words[1] in ("download", "mnist"):  # these need data from elsewhere, and have tests of their own
        assert all(word in cli(words[1], "--help").out for word in words if word.startswith("--"))
    else:
        is_res27 = not any(word.startswith(("model.backbone.name", "init=")) for word in words)
        words = [word for word in words if word != "model.backbone.pretrained=true"]  # it would download
        if words[1] == "train":
            words += [*TINY, *BRIEFLY] if is_res27 else BRIEFLY
            if any(word.startswith("teacher.") for word in words):  # A student has its teacher's dimension.
                words.remove("model.backbone.dim=16")
        cli(*words[1:])
    if words[1] == "audit":  # the user deletes rows, of which a random network finds many
        write("findings.csv", Path("findings.csv").read_text().splitlines()[:2])


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda p: p.name
)
def test_the_examples_run(page, cli, data, trained, stand_in, blob_yunet):
    for entry in data.iterdir():
        Path(entry.name).symlink_to(entry)
    if "--output runs/mine" not in page.read_text():
        shutil.copytree(trained.parent, "runs/mine")
        shutil.copy(trained, "runs/mine/best.safetensors")
    for kind, text in BLOCK.findall(page.read_text()):
        if re.match(r"# \S+\.(py|yaml)\n", text):
            Path(text.split()[1]).write_text(text)
        elif kind == "python":
            exec(text, {"__name__": "__main__"})
        else:
            for line in text.replace("\\\n", "").splitlines():
                run_line(cli, line)


def test_the_generated_pages_are_up_to_date():
    generator = runpy.run_path(str(DOCS / "write_reference.py"))
    for name, text in generator["pages"]().items():
        assert (DOCS / "reference" / name).read_text() == text, "run scripts/docs"


def keys(settings, prefix=""):
    for name, field in settings.model_fields.items():
        is_section = hasattr(field.annotation, "model_fields")
        yield from keys(field.annotation, f"{prefix}{name}.") if is_section else [prefix + name]


def test_the_config_reference_has_every_key():
    page = (DOCS / "reference/config.md").read_text()
    training_section = page.partition("## Training configs")[2].partition("## Benchmark keys")[0]
    listed = re.findall(r"^\| `(.*?)`", training_section, re.MULTILINE)
    expected = set(keys(TrainConfig))
    for section, registry in ("model.backbone", BACKBONES), ("loss", LOSSES), ("loss", MARGINS):
        for name in filter(registry.is_built_in, registry.names()):
            expected |= {f"{section}.{option}" for option in registry.options(name)}
    assert set(listed) == expected


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([^)#]*)", (REPOSITORY / "README.md").read_text()))
    pages = {page.relative_to(DOCS).as_posix() for page in DOCS.glob("*/*.md")}
    assert linked == pages


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_the_architecture_page_names_files_that_exist():
    text = (DOCS / "reference/architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", text)
    missing = [
        path for path in paths if not any((REPOSITORY / base / path).exists() for base in ("", "src/vmffl"))
    ]
    assert paths
    assert not missing
