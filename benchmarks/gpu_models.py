"""The models that gpu_vs_pytorch.py times, with seeded random weights. Each takes one tensor and gives one."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn

Example = tuple[nn.Module, np.ndarray]


class UNet(nn.Module):
    """Three levels, with GroupNorm and SiLU after each convolution."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(self._block, (3, *widths), widths))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(self._block(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        steps = [(nn.Conv2d(n, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()) for n in (inputs, outputs)]
        return nn.Sequential(*steps[0], *steps[1])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for widen, block in zip(self.widen, self.up):
            x = block(torch.cat([widen(x), skips.pop()], 1))
        return self.head(x)


class HiddenStates(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.encoder(x).last_hidden_state


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def calibrated(module: nn.Module, batch: int, side: int) -> Example:
    """Batch norm takes its statistics from random pictures, or the activations would vanish or explode."""
    norms = [norm for norm in module.modules() if isinstance(norm, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        with torch.no_grad():
            module.train()(torch.randn(4, 3, side, side))
    return module, normal(batch, 3, side, side)


def from_timm(name: str, side: int = 224) -> Example:
    import timm

    return calibrated(timm.create_model(name), 1, side)


def from_torchvision(name: str, batch: int = 1) -> Example:
    import torchvision

    return calibrated(torchvision.models.get_model(name), batch, 224)


def text_encoder(kind: str, batch: int, **settings: int) -> Example:
    from transformers import AutoConfig, AutoModel

    encoder = AutoModel.from_config(AutoConfig.for_model(kind, **settings))
    return HiddenStates(encoder), np.random.default_rng(0).integers(1000, 30000, (batch, 128))


def whisper_encoder() -> Example:
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    return HiddenStates(WhisperEncoder(WhisperConfig())), normal(1, 80, 3000)


MODELS: dict[str, Callable[[], Example]] = {
    "efficientnet_b0": partial(from_timm, "efficientnet_b0"),
    "convnext_atto": partial(from_timm, "convnext_atto"),
    "mobilevit_xs": partial(from_timm, "mobilevit_xs", 256),
    "vit_small": partial(from_timm, "vit_small_patch16_224"),
    "cspdarknet53": partial(from_timm, "cspdarknet53", 256),
    "bert_4_layers": partial(text_encoder, "bert", 1, num_hidden_layers=4),
    "whisper_encoder": whisper_encoder,
    "unet": lambda: (UNet(), normal(1, 3, 224, 224)),
    "distilbert_batch_8": partial(text_encoder, "distilbert", 8),
    "mobilenet_v2": partial(from_torchvision, "mobilenet_v2"),
    "resnet18": partial(from_torchvision, "resnet18"),
    "resnet50": partial(from_torchvision, "resnet50"),
    "resnet50_batch_32": partial(from_torchvision, "resnet50", 32),
}
USUAL = list(MODELS)[:9]


def make(name: str) -> Example:
    torch.manual_seed(0)
    module, x = MODELS[name]()
    return module.eval(), x


def to_onnx(module: nn.Module, x: np.ndarray) -> bytes:
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(module, torch.from_numpy(x), file, input_names=["x"], opset_version=17, dynamo=False)
    return file.getvalue()
