"""A picture's file as RGB pixels, the way a browser shows it on white. Safe in threads."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from shardline.gateway.pictures.errors import BadPicture
from shardline.gateway.pictures.geometry import Layout, Size

MAX_SIDE = 65535  # Resizing takes memory for each pixel of a side, however short the other is.
MAX_JPEG_SCANS = 500  # Each is a pass over all pixels, and may take only a few bytes.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def measure(data: bytes, max_pixels: int) -> Size:
    """The size when upright, from the header alone."""
    with _opened(data, max_pixels) as image:
        return (image.height, image.width) if _orientation(image) > 4 else image.size


def develop(data: bytes, max_pixels: int, layout: Layout) -> list[bytes]:
    """Each view's pixels, as [height, width, 3]."""
    with _opened(data, max_pixels) as stored:
        turn = _UPRIGHT.get(_orientation(stored))
        stored.load()
        image = _on_white(stored)
    if turn is not None:
        image = image.transpose(turn)
    resampling = Image.Resampling[layout.filter]
    for size in layout.resizes:
        image = image.resize(size, resampling)
    return [image.crop(view.box).resize(view.size, resampling).tobytes() for view in layout.views]


@contextmanager
def _opened(data: bytes, max_pixels: int) -> Iterator[Image.Image]:
    limit = f"the limit of {max_pixels} pixels (--image-max-pixels)"
    # Opening an animation may already fill a frame. Pillow refuses that at twice this.
    Image.MAX_IMAGE_PIXELS = max_pixels
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        picture = f"the picture of {image.width} x {image.height}"
        if image.width * image.height > max_pixels:
            raise BadPicture(f"{picture} passes {limit}")
        if max(image.size) > MAX_SIDE:
            raise BadPicture(f"{picture} passes the limit of {MAX_SIDE} pixels on a side")
        if image.info.get("progressive") and data.count(b"\xff\xda") > MAX_JPEG_SCANS:
            raise BadPicture(f"the JPEG passes the limit of {MAX_JPEG_SCANS} scans")
        yield image
    except BadPicture:
        raise
    except Image.DecompressionBombError as error:
        raise BadPicture(f"the picture passes {limit}") from error
    except UnidentifiedImageError as error:
        raise BadPicture("the picture is damaged, or is none of PNG, JPEG, WebP and GIF") from error
    except Exception as error:  # Pillow's readers fail with many types.
        raise BadPicture(f"the picture is damaged: {error}") from error


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # Damaged EXIF data does not keep a picture from being shown.
        # PNG's own method would decode all pixels, to look behind them.
        if (value := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in _UPRIGHT:
            return int(value)
    return 1


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode == "I;16":  # which Pillow would clip, and not scale
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        grey[levels == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    paper = Image.new("RGB", image.size, "white")
    paper.paste(image, mask=image)
    return paper


# They are about clients' files, which are either taken or refused.
warnings.filterwarnings("ignore", module=r"PIL\.")
