"""SigLIP's text tower in NumPy, on the memory-mapped checkpoint, because importing PyTorch is slower than a search."""

import json
import mmap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from scenetag.workers.models.backbones import SIGLIP
from scenetag.workers.models.checkpoints import WEIGHTS_FILE

Floats = NDArray[np.float32]

# SigLIP was trained on lower-case text padded to exactly this length, and fails on anything else.
TOKENS = 64
TOKENIZER_FILE = "tokenizer.json"
LAYERS = HEADS = 12
NORM_EPSILON = 1e-6
BATCH_SIZE = 16
_PREFIX = "text_model."


def _map_weights(path: Path) -> dict[str, Floats]:
    """The safetensors library would copy each tensor, and a query needs only a few rows of the largest."""
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    data_offset = 8 + int.from_bytes(mapped[:8], "little")
    return {
        name.removeprefix(_PREFIX): np.ndarray(tensor["shape"], "<f4", mapped, data_offset + tensor["data_offsets"][0])
        for name, tensor in json.loads(mapped[8:data_offset]).items()
        if name.startswith(_PREFIX)
    }


class TextEncoder:
    """The constructor may download the checkpoint. Thread-safe."""

    version = SIGLIP.version

    def __init__(self, trunks_dir: Path | None) -> None:
        directory = SIGLIP.checkpoint.resolve_directory(trunks_dir, also=(TOKENIZER_FILE,))
        self._weights = _map_weights(directory / WEIGHTS_FILE)
        self._tokenizer = Tokenizer.from_file(str(directory / TOKENIZER_FILE))
        self._tokenizer.enable_truncation(TOKENS)
        self._tokenizer.enable_padding(length=TOKENS, pad_id=0, pad_token="<pad>")

    def is_within_token_limit(self, text: str) -> bool:
        return not self._tokenizer.encode(text.lower()).overflowing

    def embed_texts(self, texts: Sequence[str]) -> Floats:
        """Returns unit vectors [text, 768] in the space of the `search` embeddings. Longer texts are truncated."""
        tokens = np.array([self._tokenizer.encode(text.lower()).ids for text in texts])
        batches = (tokens[start : start + BATCH_SIZE] for start in range(0, len(tokens), BATCH_SIZE))
        vectors = np.concatenate([self._embed_tokens(batch) for batch in batches])
        unit: Floats = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        return unit

    def _embed_tokens(self, tokens: NDArray[np.int64]) -> Floats:
        """Between layers the states are [text * token, channel], so that each product is one matrix call."""
        token_embeddings = self._weights["embeddings.token_embedding.weight"][tokens]
        states = (token_embeddings + self._weights["embeddings.position_embedding.weight"]).reshape(tokens.size, -1)
        for index in range(LAYERS):
            layer = f"encoder.layers.{index}"
            states += self._apply_attention(
                f"{layer}.self_attn", self._apply_layer_norm(f"{layer}.layer_norm1", states)
            )
            hidden = self._apply_linear(f"{layer}.mlp.fc1", self._apply_layer_norm(f"{layer}.layer_norm2", states))
            states += self._apply_linear(f"{layer}.mlp.fc2", _apply_gelu(hidden))
        return self._apply_linear("head", self._apply_layer_norm("final_layer_norm", states[TOKENS - 1 :: TOKENS]))

    def _apply_attention(self, name: str, states: Floats) -> Floats:
        """Unmasked: SigLIP attends to its padding too."""
        width = states.shape[1] // HEADS
        queries, keys, values = (
            self._apply_linear(f"{name}.{part}_proj", states).reshape(-1, TOKENS, HEADS, width).swapaxes(1, 2)
            for part in "qkv"
        )
        logits = queries @ keys.swapaxes(2, 3) * width**-0.5
        exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
        mixed = exponentials @ values / exponentials.sum(axis=-1, keepdims=True)
        return self._apply_linear(f"{name}.out_proj", mixed.swapaxes(1, 2).reshape(states.shape))

    def _apply_linear(self, name: str, states: Floats) -> Floats:
        return states @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _apply_layer_norm(self, name: str, states: Floats) -> Floats:
        centered = states - states.mean(axis=1, keepdims=True)
        standardized: Floats = centered / np.sqrt(centered.var(axis=1, keepdims=True) + NORM_EPSILON)
        return standardized * self._weights[f"{name}.weight"] + self._weights[f"{name}.bias"]


def _apply_gelu(values: Floats) -> Floats:
    """The tanh approximation, which SigLIP was trained with."""
    activated: Floats = 0.5 * values * (1 + np.tanh(0.7978845608 * values * (1 + 0.044715 * values * values)))
    return activated
