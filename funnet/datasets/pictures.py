"""A picture of one digit, made to look as MNIST's do: light on black, 20 pixels tall, centred by its mass."""

import warnings
from pathlib import Path

import numpy as np

_SIGNATURES = b"\x89PNG", b"\xff\xd8\xff"
_LARGEST = 1024  # A larger picture is reduced to this before anything else.
_BOX = 20 / 28  # MNIST's digit, as a share of its image.
_STROKE = 1 / 9  # Its stroke, as a share of the digit.
_SUFFIXES = ".png", ".jpg", ".jpeg", ".gif", ".bmp", ".webp", ".heic", ".tif", ".tiff"


def is_picture(path: Path) -> bool:
    """Whether `path` is a PNG or a JPEG file, or is named as a picture is."""
    with path.open("rb") as file:
        return path.suffix.lower() in _SUFFIXES or file.read(4).startswith(_SIGNATURES)


def read_digit(path: Path, size: tuple[int, int] = (28, 28)) -> np.ndarray:
    """Float32 `(*size, 1)` in [0, 1], from a picture of any size, dark on light or light on dark."""
    from PIL import Image  # These are loaded only when there is a picture to read.
    from scipy import ndimage

    ink = _ink(_unframed(_grey(path)), path)
    blobs, count = ndimage.label(ndimage.binary_dilation(ink > 0.3, iterations=1 + max(ink.shape) // 100))
    masses = ndimage.sum_labels(ink, blobs, np.arange(count + 1)) * (np.arange(count + 1) > 0)
    ink = ink * (masses >= masses.max() / 12)[blobs]  # Without specks.
    rows, columns = (np.flatnonzero((ink > 0.1).any(axis=axis)) for axis in (1, 0))
    ink = ink[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]

    # A pen is thinner than MNIST's strokes, and a marker thicker. Width is twice area over outline.
    width = 2 * ink.sum() / np.hypot(*np.gradient(np.pad(ink, 1))).sum()
    if (lacking := round(_STROKE * max(ink.shape) - width)) > 1:
        ink = ndimage.maximum_filter(np.pad(ink, lacking // 2), lacking + 1, mode="constant")
    elif (spare := round(width - 1.5 * _STROKE * max(ink.shape))) > 1:
        thinner = ndimage.minimum_filter(ink, spare + 1, mode="constant")
        ink = thinner if thinner.sum() > ink.sum() / 3 else ink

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
            picture, is_png = ImageOps.exif_transpose(stored), stored.format == "PNG"
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ValueError(f"{path} is too large: the limit is {Image.MAX_IMAGE_PIXELS:,} pixels") from error
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a PNG or JPEG picture ({error})") from error
    if picture.mode.startswith("I"):  # Converting would cut 16 bits off at 255.
        levels = np.asarray(picture)
        is_opaque = levels != picture.info.get("transparency", -1)
        bands = [Image.fromarray(band) for band in (levels / np.float32(257), is_opaque * np.float32(255))]
        for band in bands:
            band.thumbnail((_LARGEST, _LARGEST), Image.Resampling.BOX)
    else:
        picture = picture.convert("RGBA").convert("LA")
        picture.thumbnail((_LARGEST, _LARGEST), Image.Resampling.BOX)
        bands = list(picture.split())
    grey, opacity = (np.asarray(band) / 255 for band in bands)
    if is_png:  # A sensor's 10 or 12 bits, or a mask's 0 and 1, fill only the bottom of the range.
        grey, opacity = (band / band.max() if 0 < band.max() < 0.25 else band for band in (grey, opacity))
    shades = grey[opacity >= opacity.max() / 2]
    if opacity.mean() > 0.5 and np.ptp(shades) > 0.03:  # The paper itself is opaque.
        return opacity * grey + (1 - opacity) * np.median(shades)
    return opacity * grey + (1 - opacity) * ((opacity * grey).sum() < opacity.sum() / 2)


def _unframed(grey: np.ndarray) -> np.ndarray:
    """`grey` with any border or desk around the paper painted as paper."""
    from scipy import ndimage

    light, _ = _two_shades(grey)
    blobs, count = ndimage.label(light != (_rim(light).mean() > 0.5))
    if not count:
        return grey
    sheet = blobs == 1 + np.argmax(np.bincount(blobs.ravel())[1:])
    whole = ndimage.binary_fill_holes(sheet)
    box = whole[ndimage.find_objects(whole.astype(int))[0]]
    # Paper is a large rectangle with a little writing on it. A thick 0 or 8 has round corners.
    if whole.mean() < 0.2 or box.mean() < 0.92 or not 0.7 < sheet.sum() / whole.sum() < 0.998:
        return grey
    return np.where(
        ndimage.binary_erosion(whole, iterations=1 + max(grey.shape) // 100), grey, np.median(grey[sheet])
    )


def _ink(grey: np.ndarray, path: Path) -> np.ndarray:
    """How far each pixel is from the paper, from 0 to 1."""
    light, contrast = _two_shades(grey)
    is_full = 0.2 < light.mean() < 0.8 or abs(light.mean() - _rim(light).mean()) > 0.5
    if contrast > 0.85 and is_full:  # The digit fills the picture, but seldom its corners.
        is_light = light[[0, 0, -1, -1], [0, -1, 0, -1]].mean() + _rim(light).mean() >= 1
        ink, noise = (grey - np.median(grey[light == is_light])) * (-1 if is_light else 1), 0.0
    else:
        ink = _off_the_paper(grey)
        ink, noise = ink * (1 if np.sum(ink**3) > 0 else -1), float(4 * np.median(np.abs(ink)))
    if ink.max() < max(0.03, 2 * noise):
        raise ValueError(
            f"{path} shows no digit that stands out; crop it to the digit, with a margin of plain paper"
        )
    full = np.quantile(ink[ink > ink.max() / 2], 0.75)
    return np.clip((ink - noise) / (full - noise), 0, 1)


def _off_the_paper(grey: np.ndarray) -> np.ndarray:
    """Each pixel less the paper's shade there, which is a smooth surface, since light may be uneven."""
    ink = grey - np.median(_rim(grey))
    if min(grey.shape) > 8:
        y, x = np.meshgrid(*(np.linspace(-1, 1, n) for n in grey.shape), indexing="ij")
        terms = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=-1)
        for _ in range(4):  # Each fit is to the half of the pixels that is most like paper by the last.
            paper = np.abs(ink) <= np.median(np.abs(ink))
            ink = grey - terms @ np.linalg.lstsq(terms[paper], grey[paper], rcond=None)[0]
    return ink


def _two_shades(grey: np.ndarray) -> tuple[np.ndarray, float]:
    """Which pixels are of the lighter of two shades, and the share of the variance that those two explain."""
    light = grey > grey.mean()
    if np.ptp(grey) < 0.01:
        return light, 0
    for _ in range(8):
        light = grey > (grey[light].mean() + grey[~light].mean()) / 2
    return light, (grey[light].mean() - grey[~light].mean()) ** 2 * light.var() / grey.var()


def _rim(pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
