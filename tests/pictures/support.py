"""A tiny vision model, and painted panoramas and skyboxes."""

import json

import numpy as np
import torch
import transformers
from PIL import Image

from vlnse.world.observation import VIEW_ELEVATIONS, VIEW_HEADINGS

MARKER_COLOURS = np.array(
    [(40 + 18 * (view % 12), 60 + 80 * (view // 12), 255) for view in range(36)], np.uint8
)


def write_encoder(folder, seed=0, model=None, shortest_edge=96):
    """By default it reads only the middle of a view, which keeps cutting cheap."""
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[1], layer_type="basic")
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        (model or transformers.ResNetModel(config)).save_pretrained(folder)
    processor = {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": shortest_edge},
        "resample": 2,
    }
    processor |= {"crop_size": {"height": 16, "width": 16}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def write_colour_encoder(folder, hues, least, shortest_edge=96):
    """A ResNet with a channel for each colour. One with random weights barely tells them apart.

    `hues` are unit vectors from grey, and a channel sees pixels that go further than `least` along its own.
    """
    config = transformers.ResNetConfig(embedding_size=32, hidden_sizes=[32], depths=[1], layer_type="basic")
    model = transformers.ResNetModel(config).requires_grad_(False)
    first = model.embedder.embedder
    first.convolution.weight.zero_()[: len(hues), :, 3, 3] = torch.tensor(20 * hues)
    first.normalization.bias.fill_(-20 * least)
    model.encoder.stages[0].layers[0].layer[1].normalization.weight.zero_()  # leaves only the shortcut
    return write_encoder(folder, model=model, shortest_edge=shortest_edge)


def direction(heading, elevation):
    """(..., 3) in the map's frame: headings turn from +y towards +x."""
    level = np.cos(elevation)
    return np.stack([level * np.sin(heading), level * np.cos(heading), np.sin(elevation)], -1)


def panorama_directions(width, centre=0.0):
    across, down = np.meshgrid(np.arange(width) + 0.5, np.arange(width // 2) + 0.5)
    return direction(centre + across / width * 2 * np.pi - np.pi, np.pi / 2 - down / width * 2 * np.pi)


def skybox_directions(size, rotation):
    """What each face's pixels show, worked out the simulator's way and not from our own table.

    It gives OpenGL faces 2, 4, 0, 5, 1, 3 as +x, -x, +y, -y, +z, -z, and turns that cube by the pose.
    Its camera is then turned half round and read out upside down, which negates every direction.
    """
    s, t = np.meshgrid(*[(np.arange(size) + 0.5) / size * 2 - 1] * 2)
    one = np.ones_like(s)
    cube = [(one, -t, -s), (-one, -t, s), (s, one, t), (s, -one, -t), (s, -t, one), (-s, -t, -one)]
    by_face = dict(zip((2, 4, 0, 5, 1, 3), cube, strict=True))
    rays = np.array([-np.stack(by_face[face], -1) @ rotation.T for face in range(6)])
    return rays / np.linalg.norm(rays, axis=-1, keepdims=True)


def paint_markers(directions):
    """A disc of its own colour, 3 degrees in radius, where each view should look."""
    closeness = directions @ direction(VIEW_HEADINGS, VIEW_ELEVATIONS).T
    inside = closeness.max(-1, keepdims=True) > np.cos(np.radians(3))
    return Image.fromarray(MARKER_COLOURS[closeness.argmax(-1)] * inside)


def paint_directions(directions):
    """Each pixel's colour says where it looks."""
    return Image.fromarray(np.rint(127.5 + 127.5 * directions).astype(np.uint8))


def turned(image, columns):
    """As seen by a camera that has turned this many columns to the right."""
    return Image.fromarray(np.roll(image, -columns, axis=1))
