"""`vmffl gallery`: adding, removing, renaming and listing the identities in a gallery's file."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vmffl.cli.options import (
    Aligned,
    BatchSize,
    Detector,
    Device,
    Faces,
    Json,
    Model,
    PlainCommand,
    Preprocessing,
    load_model,
    print_table,
)
from vmffl.errors import InputError

if TYPE_CHECKING:
    from vmffl.gallery.gallery import Gallery

app = typer.Typer(
    help="Add, remove, rename and list the identities of a gallery.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_NAMED = 10

File = Annotated[Path, typer.Argument(metavar="FILE", help="This `.npz` file holds the gallery.")]


@app.command("add", cls=PlainCommand)
def add(
    file: File,
    model: Model,
    images: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="IMAGE",
            help="These are the images to enrol, or folders of them. Give either them or `--list`.",
        ),
    ] = None,
    identity: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Enrol all the faces under this name. By default, each subfolder is an identity, and any "
            "other image is enrolled under its file name.",
        ),
    ] = None,
    named_clusters: Annotated[
        Path | None,
        typer.Option(
            "--list",
            metavar="CSV",
            help="Enrol the rows of this file from `vmffl cluster` whose `group` is a name.",
        ),
    ] = None,
    root: Annotated[
        Path | None, typer.Option(metavar="DIR", help="With `--list`, this is the folder that was clustered.")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Enrol the faces even if they conflict with the gallery.")
    ] = False,
    face: Faces = None,
    aligned: Aligned = None,
    preprocessing: Preprocessing = None,
    detector: Detector = None,
    device: Device = "auto",
    batch_size: BatchSize = None,
) -> None:
    """Enrol faces, and create the gallery if it is missing.

    Nothing is added if a face is already enrolled under another name, or is clearly not the person whom it
    joins. An image that its identity already has is skipped. The faces are found by the gallery's detector.
    """
    from vmffl.curation.names import embed_named
    from vmffl.embeddings.npz import check_name
    from vmffl.gallery.conflicts import enrol_checked

    if bool(images) == (named_clusters is not None):
        raise InputError("give either the images to enrol or --list")
    if (named_clusters is None) != (root is None):
        raise InputError("--list and --root go together: the list names images in that folder")
    if named_clusters is not None and identity is not None:
        raise InputError("--list names the identities, so it cannot be used with --identity")
    if not file.exists():
        check_name(file)

    face_model = load_model(model, device, preprocessing, detector, batch_size)
    with _editing(file, may_create=True) as gallery:
        face_model.card = face_model.card.with_detector(face_model.detector_for(gallery, aligned))
        if named_clusters is not None and root is not None:
            faces = embed_named(face_model, named_clusters, root, aligned, face)
        else:
            faces = face_model.snapshot().embed_usable(
                images or [], aligned, face, has_identities=identity is None
            )
        before = len(gallery)
        count = enrol_checked(gallery, faces, identity, face_model.rule("cosine"), force)
    print(f"faces added: {count:,}")
    if count < len(faces):
        print(f"faces that were enrolled already: {len(faces) - count:,}")
    new = gallery.people[before:]
    if new:
        print(f"new identities: {', '.join(new[:_NAMED])}{', ...' if len(new) > _NAMED else ''}")
    _print_size(file, gallery)


@app.command("remove", cls=PlainCommand)
def remove(
    file: File,
    identities: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="IDENTITY",
            help="These identities are removed with all their faces. With `--image`, they lose only "
            "those faces.",
        ),
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Remove only the face from this image, as `vmffl gallery list --images` names it. The "
            "option may be repeated.",
        ),
    ] = None,
) -> None:
    """Erase identities, or single faces, from a gallery."""
    from vmffl.embeddings.embeddings import as_text

    if not identities and not image:
        raise InputError("give the identities to remove, or --image")
    with _editing(file) as gallery:
        if image:
            gallery.remove_faces(image, identities or None)
        else:
            for identity in dict.fromkeys(map(as_text, identities or [])):
                gallery.remove(identity)
    _print_size(file, gallery)


@app.command("rename", cls=PlainCommand)
def rename(
    file: File,
    old: Annotated[str, typer.Argument(metavar="OLD", help="This is the identity's present name.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="This is its new name.")],
    force: Annotated[
        bool, typer.Option("--force", help="If the gallery has an identity `NEW`, merge `OLD` into it.")
    ] = False,
) -> None:
    """Give an identity another name."""
    with _editing(file) as gallery:
        gallery.rename(old, new, force)
    _print_size(file, gallery)


@app.command("list", cls=PlainCommand)
def list_(
    file: File,
    images: Annotated[
        bool, typer.Option("--images", help="Also give the name of each face's image.")
    ] = False,
    as_json: Json = False,
) -> None:
    """List a gallery's identities, and the number of faces of each."""
    from vmffl.gallery.gallery import Gallery

    faces = Gallery.load(file, "cpu").faces()
    names = defaultdict(list)
    for identity, name in zip(faces.whose(), faces.names, strict=True):
        names[identity].append(name)
    if as_json:
        records = [
            {"identity": identity, "faces": len(own), **({"images": own} if images else {})}
            for identity, own in names.items()
        ]
        print(json.dumps(records, indent=2))
    elif images:
        print_table(
            ["identity", "image"], [[identity, name] for identity, own in names.items() for name in own]
        )
    else:
        print_table(["identity", "faces"], [[identity, str(len(own))] for identity, own in names.items()])


def _print_size(file: Path, gallery: "Gallery") -> None:
    print(f"identities in {file}: {len(gallery):,}")


@contextmanager
def _editing(file: Path, may_create: bool = False) -> Iterator["Gallery"]:
    """Yield the gallery, and save it unless there is an error. Commands that edit one file take turns."""
    from vmffl.embeddings.npz import lock_of
    from vmffl.files.reading import existing_file
    from vmffl.files.writing import check_writable
    from vmffl.gallery.gallery import Gallery

    check_writable(file if may_create else existing_file(file))
    with lock_of(file):
        gallery = Gallery.load(file, "cpu") if file.exists() else Gallery(device="cpu")
        yield gallery
        gallery.save(file)
