"""Resizes a decoded photo to the models' input sizes."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

ResizedInputs = dict[int, NDArray[np.uint8]]


def resize_inputs(image: Image.Image, sides: Iterable[int]) -> ResizedInputs:
    """Resizes the whole photo to a square of each side, without cropping, so all photos have the same shape."""
    return {side: np.asarray(image.resize((side, side), Image.Resampling.BILINEAR)) for side in set(sides)}
