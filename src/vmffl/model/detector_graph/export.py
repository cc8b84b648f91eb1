"""Writing the file of `vmffl export --with-detector`."""

import json
import logging
from pathlib import Path

import onnx
import torch
from torch import Tensor, nn

from vmffl.errors import InputError
from vmffl.files import replacing
from vmffl.model.detector_graph.assembly import assemble
from vmffl.model.detector_graph.check import lowest_cosine
from vmffl.model.detector_graph.opsets import op
from vmffl.model.embedder import Embedder
from vmffl.model.encoder import Encoder
from vmffl.model.onnx_export import exportable_copy, header_of, traced
from vmffl.model.onnx_file import DETECTOR_KEY
from vmffl.model.onnx_graph import read_graph
from vmffl.model.preprocessing import HALF_WHITE
from vmffl.model.runners import TorchRunner
from vmffl.model.spec import LengthKappa, ModelCard
from vmffl.published import PUBLISHED, checksum, published_file

logger = logging.getLogger(__name__)

_LOWEST_COSINE = 0.99  # The lowest accepted cosine between the graph's embedding and vmffl's.
_GREY_WEIGHTS = (0.299, 0.587, 0.114)  # Of red, green and blue, as in OpenCV.


def export_with_detector(encoder: Encoder, card: ModelCard, path: Path) -> float:
    """Write the graph. Return the lowest cosine between its embeddings of test images and vmffl's."""
    if not card.model.crop.has_faces:
        raise InputError(
            "this model takes whole images (its template is `resize`), so it does not use a face detector. "
            "Export it without a detector"
        )
    card = card.with_detector("yunet")
    yunet_file = published_file("yunet")
    encoder = exportable_copy(encoder)
    height, width, _ = card.model.crop.shape
    network = traced(
        _CropNetwork(encoder, card.length_kappa).eval(),
        torch.zeros(1, 3, height, width, dtype=torch.float32),
        card,
        opset_version=op.version,
    )
    model = assemble(read_graph(yunet_file), network.model_proto, card.model.crop)
    detector = {"name": "yunet", "licence": PUBLISHED["yunet"].licence, "sha256": checksum(yunet_file)}
    onnx.helper.set_model_props(model, {"vmffl": header_of(card), DETECTOR_KEY: json.dumps(detector)})

    with replacing(path) as partial:
        partial.write_bytes(model.SerializeToString())
        cosine = lowest_cosine(partial, Embedder(card, TorchRunner(encoder)))
        if not cosine >= _LOWEST_COSINE:  # This rejects NaN too.
            raise InputError(
                f"{path} was not written: on a test image, the cosine between the exported graph's embedding "
                f"and vmffl's is only {cosine:.3f}"
            )
    if card.threshold is not None and card.threshold.detector == "mtcnn":
        logger.warning(
            "the model's threshold was fitted on faces that MTCNN found, but this graph uses YuNet, so its "
            "error rates may differ. To refit the threshold, run `vmffl eval folder --model MODEL --root DIR "
            "--detector yunet --store-threshold accuracy` (or `far=0.001`), and export again"
        )
    return cosine


class _CropNetwork(nn.Module):
    """From (N, 3, height, width) RGB crops between 0 and 255 to embeddings, norms and any κ."""

    def __init__(self, encoder: Encoder, length_kappa: LengthKappa | None) -> None:
        super().__init__()
        self.encoder = encoder
        self.length_kappa = length_kappa

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        if self.encoder.crop.color == "grey":
            weights = pixels.new_tensor(_GREY_WEIGHTS).view(3, 1, 1)
            pixels = (pixels * weights).sum(1, keepdim=True).round()
        embeddings, norms, *from_head = self.encoder((pixels - HALF_WHITE) / HALF_WHITE)
        if self.length_kappa is not None:
            return embeddings, norms, self.length_kappa.formula(norms)
        return embeddings, norms, *from_head
