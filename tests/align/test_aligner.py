import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import pattern, photograph, save
from PIL import ExifTags, Image
from pillow_heif import from_pillow

from vmffl.align import Aligner, CropSettings, Face, Status, UnusableImage, read_image
from vmffl.errors import InputError
from vmffl.images.reading import as_source

INVERSE_OF_ORIENTATION = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}


def crops(sources, device="cpu", **settings):
    faces = [source if isinstance(source, Face) else Face("x", source) for source in sources]
    return list(Aligner(CropSettings(**settings), device).crops(faces))


def difference(first, second):
    return np.abs(first.pixels.astype(int) - second.pixels).mean()


def test_landmarks_agree_with_facenet_pytorch(orl, device):
    from facenet_pytorch import MTCNN

    pictures = [photograph(orl, person) for person in range(31, 39)]
    for picture, crop in zip(pictures, crops(pictures, device), strict=True):
        # They count from 1, and truncate.
        theirs = MTCNN().detect(picture, landmarks=True)[2][0].astype(float) - 1.5
        assert np.linalg.norm(crop.landmarks - theirs, axis=1).mean() < 4


@pytest.mark.parametrize("form", ["RGBA.png", "RGBA.webp", "RGBA.tif", "LA.png", "P.png", "P.gif", "RGB.png"])
def test_a_transparent_part_of_a_file_is_black(form):
    grey = np.full((6, 8), 200, np.uint8)
    grey[:, :3] = 100
    is_seen = grey == 200
    mode = form.partition(".")[0]
    image = Image.fromarray(grey).convert(mode)
    if "A" in mode:
        image.putalpha(Image.fromarray(255 * is_seen.astype(np.uint8)))
        image.save(form, lossless=True, exact=True)
    else:
        image.save(form, transparency=image.getpixel((0, 0)))
    for source in Path(form), Image.open(form):
        np.testing.assert_array_equal(read_image(source), np.dstack(3 * [grey * is_seen]))


@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 65535), (np.float32, 1)])
def test_an_array_with_alpha_is_laid_over_black_as_pillow_does(dtype, white):
    rgba = np.random.default_rng(0).integers(256, size=(30, 40, 4), dtype=np.uint8)
    wanted = Image.alpha_composite(Image.new("RGBA", (40, 30), "black"), Image.fromarray(rgba)).convert("RGB")
    array = (rgba * (white / 255)).astype(dtype)
    for source in array, array.transpose(2, 0, 1):
        np.testing.assert_allclose(read_image(source).astype(int), wanted, atol=1)
    array[..., 3] = 0
    assert not read_image(array).any()


def test_one_face_in_every_format_gives_one_crop(orl):
    rgb = photograph(orl, size=(240, 200))
    image = Image.fromarray(rgb)
    grey = Image.fromarray(rgb[..., 0])
    lossless_images = {
        "rgb.png": image,
        "grey.png": grey,
        "palette.png": grey.convert("P"),
        "rgba.png": image.convert("RGBA"),
        "a.pgm": grey,
        "deep.png": Image.fromarray(rgb[..., 0].astype(np.uint16) * 257),
        "a.webp": image,
        "cmyk.tif": image.convert("CMYK"),
    }
    for name, picture in lossless_images.items():
        picture.save(name, lossless=True)
    exact = list(lossless_images)
    lossy = ["upper.JPG", "cmyk.jpg", "turned.avif", "phone.heic"]
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save("turned.avif", exif=sideways, quality=100)
    from_pillow(image).save("phone.heic", quality=100)
    image.save("damaged.png", exif=b"Exif\0\0no table here")
    exact.append("damaged.png")
    image.save("upper.JPG", quality=100)
    image.convert("CMYK").save("cmyk.jpg", quality=100)
    for orientation, inverse in INVERSE_OF_ORIENTATION.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        for suffix in "png", "webp", "tif", "jpg":
            name = f"turned{orientation}.{suffix}"
            image.transpose(inverse).save(name, exif=exif, lossless=True, quality=100)
            if suffix == "jpg":
                lossy.append(name)
            else:
                exact.append(name)
    (reference,) = crops([rgb])
    for names, limit in (exact, 0), (lossy, 3):
        for opened in Path, Image.open, lambda name: as_source(io.BytesIO(Path(name).read_bytes()), name):
            for name, crop in zip(names, crops(map(opened, names)), strict=True):
                assert difference(crop, reference) <= limit, name


def test_bad_files_among_mixed_sizes_do_not_disturb_the_rest(orl):
    good = photograph(orl)
    whole = save("good.jpg", good).read_bytes()
    png = save("good.png", good).read_bytes()
    others = [
        np.zeros((1, 1, 3), np.uint8),
        np.zeros((3, 4000, 3), np.uint8),
        pattern(0, size=(90, 300)),
        b"",
        whole[:-900],
        png[:-900],
        b"text",
    ]
    first, *rest, last = crops([good, *others, photograph(orl, size=(300, 411))])
    assert [crop.status for crop in rest] == [Status.NO_FACE] * 3 + [Status.UNREADABLE] * 4
    assert all(crop.pixels.shape == (112, 96, 1) for crop in rest[:3])
    assert difference(first, crops([good])[0]) == 0
    assert last.status == Status.DETECTED


def test_which_face_is_chosen(orl):
    small = photograph(orl, 31, size=(400, 600), scale=0.45)
    large = photograph(orl, 32, size=(400, 600), scale=2, centre=(110, 200))
    both = np.where(np.arange(600)[:, None] < 240, large, small)
    x = {face: crops([both], face=face)[0].landmarks[2, 0] for face in ("central", "largest", "confident")}
    assert x["central"] == pytest.approx(300, abs=20)
    assert x["largest"] == pytest.approx(110, abs=20)
    assert min(abs(x["confident"] - x["central"]), abs(x["confident"] - x["largest"])) < 5


def test_a_large_photograph_gives_the_crop_of_a_small_one(orl):
    small, large = crops([photograph(orl), photograph(orl, size=(4000, 6000), scale=15)])
    assert difference(small, large) < 13
    np.testing.assert_allclose((large.landmarks - (3000, 2000)) / 10, small.landmarks - 125, atol=4)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    png = bytearray(save("a.png", pattern(0)).read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(UnusableImage, match="limit of 80 megapixels"):
        read_image(bytes(png))


def test_given_boxes_and_landmarks_in_order_of_preference(orl):
    picture = photograph(orl, size=(250, 700), centre=(125, 125))
    points = np.full((5, 2), np.nan)
    points[:2] = (500, 100), (540, 100)
    on_face = (70, 60, 180, 200)
    on_nothing = (470, 60, 580, 200)
    given = [
        (on_face, points),
        (on_nothing, points),
        (on_nothing, points * np.nan),
        (None, points),
        ((900, 900, 950, 950), None),
    ]
    statuses = [crop.status for crop in crops(Face("x", picture, *hints) for hints in given)]
    assert statuses == [Status.DETECTED, Status.LANDMARKS, Status.BOX, Status.LANDMARKS, Status.BOX]


def test_arrays_are_converted_or_refused():
    rgb = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    for array in (
        rgb / 255,
        rgb.astype(np.float32),
        rgb.transpose(2, 0, 1),
        rgb.astype(np.uint16) * 257,
        rgb.astype(int),
    ):
        np.testing.assert_array_equal(read_image(array), rgb)
    for array in (
        rgb / 127.5 - 1,
        rgb.astype(np.uint16),
        rgb * np.nan,
        rgb[..., :2],
        rgb[None],
        rgb > 9,
        rgb[:0],
    ):
        with pytest.raises(InputError, match="an array of"):
            read_image(array)


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_turned_photograph_gives_the_upright_ones_crop(orl, turns):
    pictures = [photograph(orl, person, size=(240, 300), centre=(130, 110)) for person in range(31, 39)]
    turned = crops([np.rot90(picture, turns) for picture in pictures])
    assert np.mean([difference(*both) < 12 for both in zip(crops(pictures), turned, strict=True)]) >= 7 / 8


def test_a_close_up_is_found_at_the_second_look(orl):
    pictures = [photograph(orl, person, size=(104, 84)) for person in range(31, 41)]
    found = crops(pictures)
    assert [crop.status for crop in found].count(Status.NO_FACE) <= 2
    assert any(crop.needed_second_look for crop in found)


def test_taking_one_face_of_several_is_said(cli, trained, orl):
    save("two.png", np.hstack([photograph(orl, 31), photograph(orl, 32)]))
    save("one.png", photograph(orl, 31))
    message = cli("verify", "--model", trained, "one.png", "two.png").err
    assert message == (
        "warning: two.png (2 faces): the image has several faces, and the central one was used\n"
    )
