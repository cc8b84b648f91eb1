"""Time `vmffl align`, including reading and writing files, against facenet-pytorch's default loop."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
from facenet_pytorch import MTCNN
from PIL import Image
from timing import options, print_machine, seconds

from vmffl.align import Aligner, CropSettings, Face, read_image
from vmffl.align.crop_folder import align_folder
from vmffl.devices import reuse_freed_memory
from vmffl.images.folders import list_images

PEER_SAMPLE = 400


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("photos", type=Path, help="a folder of images, such as LFW's")
    arguments = parser.parse_args()
    reuse_freed_memory()  # for both sides alike
    print_machine(arguments.device)
    names = list_images(arguments.photos)
    sample = names[:: max(len(names) // (3 if arguments.tiny else PEER_SAMPLE), 1)]
    with TemporaryDirectory() as scratch:
        peer = MTCNN(device=arguments.device)
        start = time.perf_counter()
        for name in sample:
            peer(Image.open(arguments.photos / name).convert("RGB"), save_path=f"{scratch}/peer.png")
        theirs = len(sample) / (time.perf_counter() - start)
        print(f"facenet-pytorch, an even sample of {len(sample):,} images: {theirs:.1f} images/s")

        start = time.perf_counter()
        counts = align_folder(arguments.photos, Path(scratch, "crops"), CropSettings(), str(arguments.device))
        ours = len(names) / (time.perf_counter() - start)
        print(
            f"vmffl, all {len(names):,} images: {ours:.1f} images/s, {ours / theirs:.1f} × as fast",
            dict(counts),
        )

        aligner = Aligner(CropSettings(), arguments.device)
        large = Path(scratch, "large.jpg")
        pixels = cv2.resize(read_image(arguments.photos / names[0]), (6000, 4000))
        for kind, picture in ("a face", pixels), ("no face", pixels[::-1] // 16):
            Image.fromarray(picture).save(large, quality=95)
            taken = seconds(lambda: list(aligner.crops([Face("", large)])), arguments.device, calls=3)
            print(f"24 megapixels with {kind}: {taken:.2f} s")


if __name__ == "__main__":
    main()
