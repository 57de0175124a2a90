import numpy as np
import torch

from scenetag.pipeline.settings import Settings
from scenetag.workers.models.backbones import SIGLIP
from scenetag.workers.models.networks import load_transformer
from scenetag.workers.models.siglip.text_encoder import TOKENS, TextEncoder


def test_the_text_encoder_agrees_with_transformers():
    texts = ["Two kids with a KITE", "海辺の犬 🐕", "very " * 100]
    trunks_dir = Settings().trunks_dir
    directory = SIGLIP.checkpoint.resolve_directory(trunks_dir, also=("tokenizer.json", "tokenizer_config.json"))
    tokens = load_transformer("AutoTokenizer", directory)(
        [text.lower() for text in texts], padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt"
    )
    with torch.no_grad():
        expected = load_transformer("SiglipTextModel", directory)(tokens["input_ids"]).pooler_output
    encoder = TextEncoder(trunks_dir)
    np.testing.assert_allclose(encoder.embed_texts(texts), torch.nn.functional.normalize(expected), atol=1e-5)
    assert [encoder.is_within_token_limit(text) for text in texts] == [True, True, False]
