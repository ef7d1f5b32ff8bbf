"""SigLIP's vectors for upright strips of a photo, which say in which direction a thing lies.

Its head pools all of a picture's patches into one vector. Given only some columns of them, it describes that
part, at no further cost in the encoder.
"""

import numpy as np
import torch
import transformers
from PIL import Image

from vlnse.base.arrays import Doubles, Floats
from vlnse.base.devices import choose_device
from vlnse.pictures.projection import VERTICAL_DEGREES
from vlnse.pictures.torch_encoder import load_processor
from vlnse_export.text_encoder import loading

STRIPS = 6  # each is two sevenths of the photo wide, and overlaps its neighbours by half
_BATCH = 6  # photos. Larger batches fall out of the cache


class StripEncoder:
    def __init__(self, source: str, device: str) -> None:
        self._device = choose_device(device)
        with loading(source):
            model = transformers.SiglipModel.from_pretrained(source, dtype=torch.float32)
            self._processor = load_processor(source)
        self._model, self._scale = model.vision_model.to(self._device).eval(), model.logit_scale.exp().item()

    @torch.inference_mode()
    def encode(self, photos: list[Image.Image]) -> Floats:
        """(photos, strips, D), from left to right."""
        pixels = self._processor(photos, return_tensors="pt")["pixel_values"].to(self._device)
        patches = torch.cat(
            [self._model(pixel_values=each).last_hidden_state for each in pixels.split(_BATCH)]
        )
        side = round(patches.shape[1] ** 0.5)
        grid, edges = patches.unflatten(1, (side, side)), np.linspace(0, side, STRIPS + 2).round().astype(int)
        strips = [self._model.head(grid[:, :, edges[n] : edges[n + 2]].flatten(1, 2)) for n in range(STRIPS)]
        vectors: Floats = torch.nn.functional.normalize(torch.stack(strips, 1), dim=2).cpu().numpy()
        return vectors * self._scale


def strip_offsets(photo: Image.Image) -> Doubles:
    """(strips,): each one's yaw from the photo's middle, anticlockwise."""
    half_width = np.tan(np.radians(VERTICAL_DEGREES / 2)) * photo.width / photo.height
    return np.asarray(np.arctan(half_width * np.linspace(1, -1, STRIPS + 2)[1:-1]))
