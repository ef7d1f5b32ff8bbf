"""What ETPNav reads from depth: DD-PPO's frozen ResNet, and the waypoint predictor of Hong et al. 2022."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from vlnse.base.arrays import Floats
from vlnse.models.blocks import BertConfig, Grid, Layer
from vlnse.models.policy import as_tensors, bias_of
from vlnse.pictures.depth import COLUMNS, ROWS
from vlnse.world.observation import RING, packing_of

_GROUPS = 16


def _normed(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = _GROUPS) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.GroupNorm(groups, outputs)]


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int):
        super().__init__()
        self.convs = nn.Sequential(
            *_normed(inputs, width, 1),
            nn.ReLU(),
            *_normed(width, width, 3, stride),
            nn.ReLU(),
            *_normed(width, 4 * width, 1),
        )
        self.downsample = nn.Sequential(*_normed(inputs, 4 * width, 1, stride) if inputs != 4 * width else ())

    def forward(self, maps: Tensor) -> Tensor:
        return functional.relu(self.convs(maps) + self.downsample(maps))


class DepthEncoder(nn.Module):
    """Its weights have the names that they have in a checkpoint."""

    def __init__(self, width: int, blocks: Sequence[int], channels: int):
        super().__init__()
        stem = nn.Sequential(*_normed(1, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        layers, inputs = OrderedDict[str, nn.Module](conv1=stem), width
        for stage, count in enumerate(blocks):
            first = _Bottleneck(inputs, own := width << stage, 2 if stage else 1)
            inputs = 4 * own
            layers[f"layer{stage + 1}"] = nn.Sequential(
                first, *(_Bottleneck(inputs, own, 1) for _ in range(1, count))
            )
        self.backbone = nn.Sequential(layers)
        self.compression = nn.Sequential(*_normed(inputs, channels, 3, groups=1), nn.ReLU())

    def forward(self, depths: Tensor) -> Tensor:
        """(N, 256, 256) to (N, channels, 4, 4)."""
        maps: Tensor = self.compression(self.backbone(functional.avg_pool2d(depths.unsqueeze(1), 2)))
        return maps


class WaypointPredictor(nn.Module):
    def __init__(self, config: BertConfig, layers: int):
        super().__init__()
        self.heads, self.views = config.heads, nn.Linear(config.feature_width, config.hidden)
        self.layers = nn.ModuleList(Layer(config) for _ in range(layers))
        self.hidden = nn.Linear(config.hidden, config.hidden)
        self.output = nn.Linear(config.hidden, ROWS * COLUMNS // RING)

    def forward(self, maps: Tensor) -> Tensor:
        """The ring's encoded depths, clockwise, to its heat map."""
        views = torch.arange(RING, device=maps.device)
        is_near = (views[:, None] + RING + 1 - views) % RING < 3  # a view sees itself and its two neighbours
        grid = Grid.of(as_tensors(packing_of([RING]), maps.device), self.heads)._replace(
            bias=bias_of(is_near)
        )
        rows = self.views(maps.flatten(1)).relu()
        for layer in self.layers:
            rows, _ = layer(rows, grid)
        heat: Tensor = self.output(self.hidden(rows).relu()).reshape(ROWS, COLUMNS)
        return heat.roll(-ROWS // RING // 2, 0)  # each view begins half a view to its left


class TorchDepth(nn.Module):
    """A DepthModel."""

    def __init__(self, encoder: DepthEncoder, predictor: WaypointPredictor):
        super().__init__()
        self.encoder, self.predictor = encoder, predictor

    def forward(self, depths: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.encoder(depths)
        return maps.mean((2, 3)), self.predictor(maps)

    def sense(self, depths: Floats) -> tuple[Floats, Floats]:
        with torch.inference_mode():
            features, heat = self(torch.from_numpy(depths).to(self.predictor.output.weight.device))
        return features.cpu().numpy(), heat.cpu().numpy()
