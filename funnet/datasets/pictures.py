"""A picture of one digit, made to look as MNIST's do: light on black, 20 pixels tall, centred by its mass."""

import warnings
from pathlib import Path

import numpy as np

_SIGNATURES = b"\x89PNG", b"\xff\xd8\xff"
_LARGEST = 1024  # A larger picture is reduced to this before anything else.
_BOX, _STROKE = (
    20 / 28,
    1 / 9,
)  # MNIST's digit as a share of its image, and its stroke as a share of the digit.


def is_picture(path: Path) -> bool:
    """Whether `path` is a PNG or a JPEG file, or is named as a picture is."""
    with path.open("rb") as file:
        named = path.suffix.lower() in (
            ".png",
            ".jpg",
            ".jpeg",
            ".gif",
            ".bmp",
            ".webp",
            ".heic",
            ".tif",
            ".tiff",
        )
        return named or file.read(4).startswith(_SIGNATURES)


def read_digit(path: Path, size: tuple[int, int] = (28, 28)) -> np.ndarray:
    """Float32 `(*size, 1)` in [0, 1], from a picture of any size, dark on light or light on dark."""
    from PIL import Image  # These are loaded only when there is a picture to read.
    from scipy import ndimage

    ink = _ink(_grey(path), path)
    blobs, count = ndimage.label(ndimage.binary_dilation(ink > 0.3, iterations=1 + max(ink.shape) // 100))
    masses = ndimage.sum_labels(ink, blobs, np.arange(count + 1)) * (np.arange(count + 1) > 0)
    ink = ink * (masses >= masses.max() / 12)[blobs]  # Without specks.
    rows, columns = (np.flatnonzero((ink > 0.1).any(axis=axis)) for axis in (1, 0))
    ink = ink[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]

    # A pen is far thinner than MNIST's strokes. A stroke's width is twice its area over its outline.
    width = 2 * ink.sum() / np.hypot(*np.gradient(np.pad(ink, 1))).sum()
    if (lacking := round(_STROKE * max(ink.shape) - width)) > 1:
        ink = ndimage.maximum_filter(np.pad(ink, lacking // 2), lacking + 1, mode="constant")

    factor = _BOX * min(size[0] / ink.shape[0], size[1] / ink.shape[1])
    height, breadth = (max(1, round(n * factor)) for n in ink.shape)
    small = np.asarray(
        Image.fromarray(ink.astype(np.float32)).resize((breadth, height), Image.Resampling.HAMMING)
    )
    centre = ndimage.center_of_mass(small)
    top, left = (
        int(np.clip(round(n / 2 - c), 0, n - m)) for n, c, m in zip(size, centre, small.shape, strict=True)
    )
    image = np.zeros((*size, 1), np.float32)
    image[top : top + height, left : left + breadth, 0] = np.clip(small / small.max(), 0, 1)
    return image


def _grey(path: Path) -> np.ndarray:
    """The picture upright, from 0 to 1. What is transparent gets the shade furthest from the ink's."""
    from PIL import Image, ImageOps

    try:
        strictly = warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning)
        with strictly, Image.open(path, formats=("PNG", "JPEG")) as stored:
            picture = ImageOps.exif_transpose(stored)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(f"{path} is too large: the limit is {Image.MAX_IMAGE_PIXELS:,} pixels") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a PNG or JPEG picture ({error})") from error
    is_deep = picture.mode.startswith("I")
    picture = picture.convert("F") if is_deep else picture.convert("RGBA").convert("LA")
    picture.thumbnail((_LARGEST, _LARGEST), Image.Resampling.BOX)
    if is_deep:
        return np.asarray(picture) / 65535
    grey, opacity = np.moveaxis(np.asarray(picture) / 255, -1, 0)
    if opacity.mean() > 0.5:  # The paper itself is opaque.
        return opacity * grey + (1 - opacity) * np.median(grey[opacity > 0.5])
    return opacity * grey + (1 - opacity) * ((opacity * grey).sum() < opacity.sum() / 2)


def _ink(grey: np.ndarray, path: Path) -> np.ndarray:
    """How far each pixel is from the paper, from 0 to 1. The paper is a smooth surface: light varies."""
    rim = np.concatenate([grey[0], grey[-1], grey[:, 0], grey[:, -1]])
    ink = grey - np.median(rim)
    if min(grey.shape) > 8:
        y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in grey.shape), indexing="ij")
        terms = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=-1)
        for _ in range(4):  # Each fit is to the half of the pixels that is most like paper by the last.
            paper = np.abs(ink) <= np.median(np.abs(ink))
            ink = grey - terms @ np.linalg.lstsq(terms[paper], grey[paper], rcond=None)[0]
    ink = ink * (1 if np.sum(ink**3) > 0 else -1)
    noise = 4 * np.median(np.abs(ink))
    if ink.max() < max(0.03, 2 * noise):
        raise ValueError(f"{path} shows no digit: it is one shade all over")
    full = np.quantile(ink[ink > ink.max() / 2], 0.75)
    return np.clip((ink - noise) / (full - noise), 0, 1)
