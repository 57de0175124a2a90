"""int8 quantization of the backbones. The scales come from stored ranges, so they are the same on every worker."""

import re
from collections.abc import Iterable, Mapping
from itertools import pairwise

import torch
from torch import Tensor, nn

# This fraction of the largest activations is clipped, which gives a finer scale for the rest.
CLIPPED_FRACTION = 2e-6
# SigLIP's embeddings and pooling head are cheap, and the head's error would pass directly into the embedding.
# WRN's first shortcut is as cheap, and alone would cause half of its quantization error.
FLOAT_LAYERS = re.compile(r"tower\.(embeddings|head)|resnet\.layer1\.0\.downsample")


def _is_residual_block(module: nn.Module) -> bool:
    return hasattr(module, "downsample")


def _find_quantization_points(network: nn.Module) -> dict[str, nn.Module]:
    """The modules whose input is quantised."""
    points: dict[str, nn.Module] = {}
    block_input_layers: set[nn.Module] = set()
    for name, module in network.named_modules():
        if _is_residual_block(module):
            block_input_layers.update([module.get_submodule("conv1"), *_get_shortcut_convolutions(module)])
        elif not isinstance(module, nn.Conv2d | nn.Linear | nn.MaxPool2d) or module in block_input_layers:
            continue
        if not FLOAT_LAYERS.search(name):
            points[name] = module
    return points


def _get_shortcut_convolutions(block: nn.Module) -> list[nn.Conv2d]:
    layers = block.downsample.modules() if isinstance(block.downsample, nn.Module) else []
    return [layer for layer in layers if isinstance(layer, nn.Conv2d)]


@torch.no_grad()
def measure_ranges(network: nn.Module, batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """Returns each point's input range as [(minimum, maximum), channel]. Only linear layers have several channels."""
    observed_ranges: dict[str, list[Tensor]] = {name: [] for name in _find_quantization_points(network)}

    def register_hook(name: str, module: nn.Module) -> torch.utils.hooks.RemovableHandle:
        def record_range(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if isinstance(module, nn.Linear):
                observed_ranges[name].append(torch.stack(inputs[0].flatten(0, -2).aminmax(dim=0)))
            else:
                maximum = inputs[0].flatten().topk(1 + int(CLIPPED_FRACTION * inputs[0].numel())).values[-1]
                observed_ranges[name].append(torch.stack([inputs[0].min(), maximum])[:, None])

        return module.register_forward_pre_hook(record_range)

    hooks = [register_hook(name, module) for name, module in _find_quantization_points(network).items()]
    for pixels in batches:
        network(pixels)
    for hook in hooks:
        hook.remove()
    extremes = {name: torch.stack(ranges).cpu() for name, ranges in observed_ranges.items()}
    return {
        name: torch.stack([stacked[:, 0].amin(dim=0), stacked[:, 1].amax(dim=0)]) for name, stacked in extremes.items()
    }


class _ActivationQuantizer(nn.Module):
    """Rounds to 256 levels, one of them zero, after multiplying each channel by its `gain`."""

    def __init__(self, extremes: Tensor, gain: Tensor | None = None) -> None:
        super().__init__()
        self.gain = gain
        extremes = extremes if gain is None else extremes * gain
        minimum, maximum = min(float(extremes[0].min()), 0), max(float(extremes[1].max()), 1e-6)
        self.scale = (maximum - minimum) / 255
        self.zero_point = round(-minimum / self.scale)

    def forward(self, values: Tensor) -> Tensor:
        values = values if self.gain is None else values * self.gain
        return torch.fake_quantize_per_tensor_affine(values, self.scale, self.zero_point, 0, 255)


class _Int8Weights(nn.Module):
    def __init__(self, layer: nn.Conv2d | nn.Linear, gain: Tensor | None, max_level: int) -> None:
        super().__init__()
        weight = layer.weight if gain is None else layer.weight / gain
        self.scale = weight.abs().amax(dim=[*range(1, weight.ndim)], keepdim=True).clamp(min=1e-12) / max_level
        self.levels = (weight / self.scale).round().to(torch.int8)
        self.layer = layer
        del layer.weight

    def forward(self, values: Tensor) -> Tensor:
        weight = self.levels.float() * self.scale
        if isinstance(self.layer, nn.Linear):
            return nn.functional.linear(values, weight, self.layer.bias)
        convolved: Tensor = self.layer._conv_forward(values, weight, self.layer.bias)
        return convolved


class _Int8PointwiseConvolution(_Int8Weights):
    """A linear layer as a 1 x 1 convolution. Without VNNI, OpenVINO's int8 kernel for it is twice as fast."""

    def forward(self, values: Tensor) -> Tensor:
        weight = self.levels[..., None, None].float() * self.scale[..., None, None]
        channels_first = values.reshape(1, 1, -1, values.shape[-1]).permute(0, 3, 1, 2)
        convolved = nn.functional.conv2d(channels_first, weight, self.layer.bias)
        return convolved.permute(0, 2, 3, 1).reshape(*values.shape[:-1], -1)


def _compute_smoothing_gain(layer: nn.Linear, extremes: Tensor) -> Tensor:
    """SmoothQuant (Xiao et al., arXiv 2211.10438).

    A few of SigLIP's channels are hundreds of times larger than the rest, which would then round to zero. Half of that
    imbalance is moved into the weights.
    """
    magnitude = extremes.abs().amax(dim=0)
    gain: Tensor = (layer.weight.norm(dim=0).clamp(min=1e-6) / magnitude.clamp(min=magnitude.median() / 2)).sqrt()
    return gain


def quantize_network(network: nn.Module, ranges: Mapping[str, Tensor], *, saturating: bool) -> None:
    """Rewrite the network in the form that OpenVINO turns into int8 arithmetic.

    A `saturating` processor adds pairs of products in 16 bits. The first convolution, whose inputs are all large,
    would overflow them, so it gets weights of 7 bits there.
    """
    points = _find_quantization_points(network)
    # Pooling keeps the levels, so the block after it needs no rounding of its own.
    pooled = {after for before, after in pairwise(points) if isinstance(points[before], nn.MaxPool2d)}
    layers = {name: layer for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)}
    gains = {
        name: _compute_smoothing_gain(layer, ranges[name])
        for name, layer in points.items()
        if isinstance(layer, nn.Linear)
    }
    for name, layer in layers.items():
        if not FLOAT_LAYERS.search(name):
            max_level = 63 if saturating and name == next(iter(layers)) else 127
            wrapper = _Int8PointwiseConvolution if saturating and isinstance(layer, nn.Linear) else _Int8Weights
            network.set_submodule(name, wrapper(layer, gains.get(name), max_level))
    for name in reversed(points):
        if name not in pooled:
            quantizer = _ActivationQuantizer(ranges[name], gains.get(name))
            network.set_submodule(name, nn.Sequential(quantizer, network.get_submodule(name)))
