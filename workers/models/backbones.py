"""The frozen backbones. One record ties each one's weights to its preprocessing, for both training and serving."""

from dataclasses import dataclass
from pathlib import Path

from scenetag.workers.models.checkpoints import Checkpoint, LocalWeights

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
EMBEDDING_SIDE = 224
HEADS_DIRECTORY = Path(__file__).parent / "heads"


@dataclass(frozen=True)
class Backbone:
    name: str
    checkpoint: Checkpoint | LocalWeights
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    # `module:Class` of the PyTorch module, imported on first use. It is called with the weights' directory and this.
    module_class: str
    # timm's name for the network of a scene backbone.
    architecture: str = ""
    # Increment when a change to decoding, resizing or the network changes the outputs: every photo is read again.
    preprocessing: int = 1

    @property
    def version(self) -> str:
        return f"{self.name}-{self.checkpoint.revision[:8]}-p{self.preprocessing}"

    @property
    def ranges(self) -> Path:
        """The file with the activation ranges for int8 quantization."""
        directory = self.checkpoint.path if isinstance(self.checkpoint, LocalWeights) else HEADS_DIRECTORY / "ranges"
        return directory / f"{self.name}.ranges.safetensors"


def build_custom_backbone(architecture: str, weights: LocalWeights) -> Backbone:
    """Returns a scene backbone that `scenetag train scenes` chose or fine-tuned."""
    return Backbone(architecture, weights, IMAGENET_MEAN, IMAGENET_STD, WRN.module_class, architecture)


WRN = Backbone(
    "wrn-50-2",
    Checkpoint(
        "timm/wide_resnet50_2.racm_in1k",
        revision="30f73aceaaa1911830a9795b83ab1908dba18719",
        sha256="03b71d65fb2c73bb0de079a1781009f27a782ec481d2f64ab3bde9b1cdec3000",
        megabytes=276,
    ),
    IMAGENET_MEAN,
    IMAGENET_STD,
    "scenetag.workers.models.scenes.backbone:ResNetEmbedding",
    "wide_resnet50_2",
)
DETR_RESNET = Backbone(
    "detr-resnet-50",
    Checkpoint(
        "facebook/detr-resnet-50",
        revision="1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b",
        sha256="830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81",
        megabytes=167,
    ),
    IMAGENET_MEAN,
    IMAGENET_STD,
    "scenetag.workers.models.objects.backbone:DetrFeatureMaps",
)
SIGLIP = Backbone(
    "siglip2-base",
    Checkpoint(
        "google/siglip2-base-patch16-224",
        revision="75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
        sha256="612923381c76ec5a9bed335d1c48827e3f2e506ac31b044b63b2031fadee6a0b",
        megabytes=1501,
        companion_files=("tokenizer.json",),
    ),
    (0.5, 0.5, 0.5),
    (0.5, 0.5, 0.5),
    "scenetag.workers.models.siglip.backbone:SiglipImageEmbedding",
)
