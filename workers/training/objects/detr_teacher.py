"""DETR's transformer, which pseudo-labels the COCO classes that a training dataset does not annotate.

Its input is the stride-32 feature map that training already caches, so the backbone runs only once.
"""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_convert

from scenetag.pipeline.progress import track_progress
from scenetag.pipeline.records import Detection
from scenetag.workers.models.backbones import DETR_RESNET
from scenetag.workers.models.checkpoints import WEIGHTS_FILE
from scenetag.workers.training.features import FeatureCache, load_features, save_features
from scenetag.workers.training.objects.datasets import Box

LAYERS, ATTENTION_HEADS, CHANNELS = 6, 8, 256
MIN_POSITIVE_SCORE, MIN_IGNORED_SCORE = 0.55, 0.25


class DetrTeacher:
    def __init__(self, cache: FeatureCache) -> None:
        directory = DETR_RESNET.checkpoint.resolve_directory(cache.settings.trunks_dir)
        self._cache = cache
        self._weights = load_file(directory / WEIGHTS_FILE, device=str(cache.device))
        self._names = {
            int(key): name for key, name in json.loads((directory / "config.json").read_bytes())["id2label"].items()
        }
        self.classes = set(self._names.values())

    def label_photos(self, feature_files: Sequence[Path]) -> list[list[Box]]:
        """Returns each photo's pseudo-labeled boxes. Those that score below MIN_POSITIVE_SCORE are `ignored`."""
        return [
            [
                Box(
                    detection.label,
                    (detection.x0, detection.y0, detection.x1, detection.y1),
                    ignored=detection.score < MIN_POSITIVE_SCORE,
                )
                for detection in photo
                if detection.score >= MIN_IGNORED_SCORE
            ]
            for photo in self.detect_objects(feature_files)
        ]

    def detect_objects(self, feature_files: Sequence[Path]) -> list[list[Detection]]:
        files = [file.parent.with_name(f"{file.parent.name}-teacher") / file.name for file in feature_files]
        missing = [(source, file) for source, file in zip(feature_files, files, strict=True) if not file.exists()]
        batch_size = self._cache.settings.batch_size
        for start in track_progress(range(0, len(missing), batch_size), f"DETR labels, {len(missing):,} photos"):
            batch = missing[start : start + batch_size]
            maps = torch.stack([load_features(source)[1] for source, _ in batch]).to(self._cache.device)
            for (_, file), *outputs in zip(batch, *self._run_transformer(maps), strict=True):
                save_features(file, outputs)
        return [
            [
                Detection(self._names[int(label)], score, 1, *corners)
                for score, label, corners in zip(*(part.tolist() for part in load_features(file)), strict=True)
            ]
            for file in files
        ]

    def _run_transformer(self, maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cells = maps.flatten(2).transpose(1, 2)
        positions = _compute_sine_positions(maps.shape[-1]).to(maps.device)
        for layer in (f"model.encoder.layers.{index}" for index in range(LAYERS)):
            cells = self._apply_feed_forward(
                layer, self._apply_attention(f"{layer}.self_attn", cells, positions, cells, positions)
            )
        query_positions = self._weights["model.query_position_embeddings.weight"]
        objects = torch.zeros_like(query_positions).expand(len(maps), -1, -1)
        for layer in (f"model.decoder.layers.{index}" for index in range(LAYERS)):
            objects = self._apply_attention(f"{layer}.self_attn", objects, query_positions, objects, query_positions)
            objects = self._apply_feed_forward(
                layer, self._apply_attention(f"{layer}.encoder_attn", objects, query_positions, cells, positions)
            )
        objects = self._apply_layer_norm("model.decoder.layernorm", objects)
        scores, labels = self._apply_linear("class_labels_classifier", objects).softmax(-1)[..., :-1].max(-1)
        hidden = self._apply_linear(
            "bbox_predictor.layers.1", self._apply_linear("bbox_predictor.layers.0", objects).relu()
        ).relu()
        boxes = box_convert(self._apply_linear("bbox_predictor.layers.2", hidden).sigmoid(), "cxcywh", "xyxy")
        return scores, labels, boxes.clamp(0, 1)

    def _apply_linear(self, name: str, tokens: Tensor) -> Tensor:
        return functional.linear(tokens, self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _apply_layer_norm(self, name: str, tokens: Tensor) -> Tensor:
        return functional.layer_norm(tokens, [CHANNELS], self._weights[f"{name}.weight"], self._weights[f"{name}.bias"])

    def _apply_attention(
        self, name: str, tokens: Tensor, positions: Tensor, memory: Tensor, memory_positions: Tensor
    ) -> Tensor:
        query, key, value = (
            self._apply_linear(f"{name}.{part}_proj", source).unflatten(-1, (ATTENTION_HEADS, -1)).transpose(1, 2)
            for part, source in (("q", tokens + positions), ("k", memory + memory_positions), ("v", memory))
        )
        attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return self._apply_layer_norm(f"{name}_layer_norm", tokens + self._apply_linear(f"{name}.out_proj", attended))

    def _apply_feed_forward(self, layer: str, tokens: Tensor) -> Tensor:
        residual = self._apply_linear(f"{layer}.fc2", self._apply_linear(f"{layer}.fc1", tokens).relu_())
        return self._apply_layer_norm(f"{layer}.final_layer_norm", tokens + residual)


def _compute_sine_positions(side: int) -> Tensor:
    half = CHANNELS // 2
    angles = (torch.arange(1, side + 1) / side * 2 * math.pi)[:, None] / 10_000 ** (torch.arange(0, half, 2) / half)
    waves = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
    return torch.cat([waves[:, None].expand(-1, side, -1), waves[None].expand(side, -1, -1)], dim=-1).flatten(0, 1)
