"""Pictures for tests, as files and as parts of requests."""

import base64
import io

import numpy as np
from PIL import Image


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def encoded(picture):
    data = picture if isinstance(picture, bytes) else saved(picture)
    return base64.b64encode(data).decode()


def data_url(picture):
    return f"data:image/png;base64,{encoded(picture)}"


def part(picture):
    """For the chat route. A string is taken for a URL."""
    url = picture if isinstance(picture, str) else data_url(picture)
    return {"type": "image_url", "image_url": {"url": url}}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}
