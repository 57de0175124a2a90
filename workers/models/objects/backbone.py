"""The detector's backbone as a PyTorch module."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.models import resnet50

from scenetag.workers.models.backbones import Backbone
from scenetag.workers.models.checkpoints import WEIGHTS_FILE


class DetrFeatureMaps(nn.Module):
    """Outputs the stride-16 map (1,024 channels), and the stride-32 map after DETR's projection (256 channels).

    That projection was trained on all of COCO, so it preserves classes that one fitted to a subset would lose.
    """

    def __init__(self, directory: Path, backbone: Backbone) -> None:
        super().__init__()
        weights = load_file(directory / WEIGHTS_FILE)

        def select_weights(prefix: str) -> dict[str, Tensor]:
            return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}

        resnet = resnet50()
        resnet.fc = nn.Identity()
        resnet.load_state_dict(select_weights("model.backbone.conv_encoder.model."))
        projection = nn.Conv2d(2048, 256, 1)
        projection.load_state_dict(select_weights("model.input_projection."))
        self.to_stride_16 = nn.Sequential(
            resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool, resnet.layer1, resnet.layer2, resnet.layer3
        )
        self.to_stride_32 = nn.Sequential(resnet.layer4, projection)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        fine = self.to_stride_16(pixels)
        return fine, self.to_stride_32(fine)
