"""The resize rule. Training and every runtime call this one function, so a policy sees the same pixels in each."""

import cv2
import numpy as np

from robopolicy.arrays import Pixels
from robopolicy.spec import ImageSize


def resize(images: Pixels, size: ImageSize) -> Pixels:
    """Stretch (..., height, width, 3) images to `size`, averaging over each new pixel's area."""
    if images.shape[-3:-1] == size:
        return images
    resized = np.empty((*images.shape[:-3], *size, 3), np.uint8)
    for index in np.ndindex(images.shape[:-3]):
        resized[index] = cv2.resize(images[index], size[::-1], interpolation=cv2.INTER_AREA)
    return resized
