"""A transformers vision model as an encoder of views, and the record that pins it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from vlnse.base.arrays import Floats
from vlnse.base.errors import InputError, first_line, some_of, with_cause
from vlnse.pictures.spec import EncoderSpec, Pixels, Pooling, Preprocessing, sample_views

_TRY_ANOTHER = "Choose a vision model such as microsoft/resnet-50 or facebook/dinov2-small."


class TorchEncoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        source: str,
        model: nn.Module,
        pooling: Pooling,
        preprocessing: Preprocessing,
        checksum: str = "",
    ) -> None:
        super().__init__()
        self.model, self.pooling, self.scale = model, pooling, preprocessing.scale
        self.register_buffer("mean", torch.tensor(preprocessing.mean))
        self.register_buffer("std", torch.tensor(preprocessing.std))
        self.eval()
        self.spec = EncoderSpec(
            source=source,
            weights_sha256=checksum or _checksum(model),
            pooling=pooling,
            width=self.encode(np.stack([preprocessing.prepare(sample_views(1)[0])])).shape[1],
            preprocessing=preprocessing,
        )

    def normalise(self, pixels: Tensor) -> Tensor:
        return ((pixels.float() * self.scale - self.mean) / self.std).permute(0, 3, 1, 2)

    def forward(self, pixels: Tensor) -> Tensor:
        """(N, height, width, 3) bytes to (N, D)."""
        output = self.model(pixel_values=self.normalise(pixels))
        pooled: Tensor = output.pooler_output if self.pooling == "pooler" else output.last_hidden_state[:, 0]
        return pooled.flatten(1)

    def encode(self, pixels: Pixels) -> Floats:
        with torch.inference_mode():
            features: Floats = self(torch.from_numpy(pixels).to(self.mean.device)).cpu().numpy()
        return features


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """It would list a classifier's weights as unused. The caller's settings come back afterwards."""
    logging = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


@quiet_transformers()
def load_encoder(source: str) -> TorchEncoder:
    """`source` is a name on the Hugging Face hub, or a folder that save_pretrained wrote."""
    if (folder := Path(source).expanduser()).is_dir():
        source = str(folder.resolve())
    try:
        processor = load_processor(source)
        model, report = transformers.AutoModel.from_pretrained(
            source, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # the hub, safetensors and transformers each have their own
        raise InputError(
            f"Cannot load the encoder {source!r}: {with_cause(error)} Give a vision model's name on the "
            "Hugging Face hub, and check the connection and any proxy. Or give a folder with its "
            "config.json, preprocessor_config.json and weights."
        ) from None
    model = getattr(model, "vision_model", model)  # CLIP and SigLIP also have a text tower

    # transformers fills what a checkpoint lacks with random numbers, as it does a ViT classifier's pooler.
    missing = set(report["missing_keys"])
    if unpooled := {key for key in missing if key.startswith("pooler.")}:
        model.pooler = None
    if missing - unpooled:
        raise InputError(f"{source} lacks the weights {some_of(missing - unpooled)}. {_TRY_ANOTHER}")
    try:
        [view] = sample_views(1)
        expected = processor(view, return_tensors="pt")["pixel_values"]
        preprocessing = _preprocessing(processor, (expected.shape[-1], expected.shape[-2]))
        with torch.inference_mode():
            output, again = (model(pixel_values=expected) for _ in range(2))
        pooling: Pooling = "first-token" if output.get("pooler_output") is None else "pooler"
        if pooling == "first-token" and output.last_hidden_state.ndim != 3:
            raise ValueError("it gives neither a pooled vector nor tokens.")
        if not torch.allclose(output[0], again[0], atol=1e-5):
            raise ValueError("its output is random, as a masked autoencoder's is.")
        encoder = TorchEncoder(source, model, pooling, preprocessing)
        found = encoder.normalise(torch.tensor(preprocessing.prepare(view))[None])
        if not torch.allclose(found, expected, atol=1e-4):
            raise ValueError("its preprocessing is more than resizing, cropping and normalising.")
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{source} cannot encode views: {first_line(error)} {_TRY_ANOTHER}") from None
    return encoder


def load_processor(source: str) -> Any:
    """The one that resizes with Pillow, as the server does, whether or not torchvision is installed."""
    # Older releases may refuse the name `transformers.AutoImageProcessor` without torchvision.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(source, backend="pil", trust_remote_code=False)


def _preprocessing(processor: Any, crop: tuple[int, int]) -> Preprocessing:
    size = processor.size
    resize = size.get("shortest_edge") or (size["width"], size["height"])
    if isinstance(resize, int) and (share := getattr(processor, "crop_pct", None)):  # ConvNeXt's and ResNet's
        resize = int(resize / share) if resize < 384 else (resize, resize)
    return Preprocessing(
        resize=resize,
        resample=int(processor.resample),
        crop=crop,
        scale=processor.rescale_factor if processor.do_rescale else 1,
        mean=processor.image_mean if processor.do_normalize else (0, 0, 0),
        std=processor.image_std if processor.do_normalize else (1, 1, 1),
    )


def _checksum(model: nn.Module) -> str:
    """Of the values alone, so that it survives saving again, and releases that rename the weights."""
    tensors = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
    digests = sorted(hashlib.sha256(tensor.contiguous().numpy().data).digest() for tensor in tensors)
    return hashlib.sha256(b"".join(digests)).hexdigest()
