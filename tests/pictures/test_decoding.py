"""Files as people save them give the pixels that they see, and damaged ones a clear error."""

import os
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from shardline.gateway.pictures.decoding import develop, measure
from shardline.gateway.pictures.errors import BadPicture
from shardline.gateway.pictures.geometry import Proportional
from tests.api.harness import peak_memory
from tests.pictures.drawings import noise, saved

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.*")
LIMIT = 1 << 26
AS_IT_IS = Proportional(1, 1, LIMIT)
FLAG = np.full((32, 64, 3), 255, np.uint8)
FLAG[:16, :32], FLAG[16:, :16] = (200, 30, 40), (20, 60, 180)
PLAIN = Image.fromarray(FLAG)
GREY = np.asarray(PLAIN.convert("L"))


def pixels(data):
    width, height = measure(data, LIMIT)
    [view] = develop(data, LIMIT, AS_IT_IS.layout((width, height)))
    return np.frombuffer(view, np.uint8).reshape(height, width, 3)


def cut_out():
    """What is white is stored as transparent black."""
    is_ink = (FLAG != 255).any(axis=2, keepdims=True)
    return Image.fromarray(np.dstack([FLAG * is_ink, 255 * is_ink]).astype(np.uint8))


def with_clear_colour(kind):
    indexed = cut_out().convert("RGB").quantize(3)
    return saved(indexed, kind, transparency=indexed.getpixel((63, 0)))


LOSSLESS = {
    "png": saved(PLAIN),
    "palette": saved(PLAIN.quantize(3)),
    "alpha": saved(cut_out()),
    "clear palette entry": with_clear_colour("PNG"),
    "clear colour": saved(cut_out().convert("RGB"), transparency=(0, 0, 0)),
    "gif": saved(PLAIN, "GIF"),
    "clear gif": with_clear_colour("GIF"),
    "webp": saved(PLAIN, "WEBP", lossless=True),
    "clear webp": saved(cut_out(), "WEBP", lossless=True),
    **{
        f"animated {kind}": saved(
            PLAIN, kind, save_all=True, append_images=[noise(64, 32)], lossless=True
        )
        for kind in ("PNG", "GIF", "WEBP")
    },
    "damaged exif": saved(PLAIN, exif=b"Exif\0\0MM\0*\xff\xff"),
    "bytes after its end": saved(PLAIN) + b"\r\n",
}
FINE = {"quality": 98, "subsampling": 0}
LOSSY = {
    "jpeg": saved(PLAIN, "JPEG", **FINE),
    "progressive": saved(PLAIN, "JPEG", progressive=True, **FINE),
    "cmyk": saved(PLAIN.convert("CMYK"), "JPEG", **FINE),
    "a phone's two pictures": saved(
        PLAIN, "MPO", save_all=True, append_images=[noise(8, 8)], **FINE
    ),
}
GREYS = {
    "8 bits": saved(Image.fromarray(GREY)),
    "16 bits": saved(Image.fromarray(GREY.astype(np.uint16) * 257)),
    "16 bits with a clear level": saved(
        Image.fromarray(np.where(GREY == 255, 7, GREY.astype(np.uint16) * 257)), transparency=7
    ),
    "alpha": saved(cut_out().convert("LA")),
}


@pytest.mark.parametrize("name", [*LOSSLESS, *LOSSY])
def test_every_form_gives_the_same_pixels(name):
    difference = np.abs(pixels((LOSSLESS | LOSSY)[name]).astype(int) - FLAG)
    assert difference.max() <= (3 if name in LOSSY else 0)


@pytest.mark.parametrize("name", GREYS)
def test_grey_keeps_its_levels(name):
    assert (pixels(GREYS[name]) == GREY[..., None]).all()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_picture_is_turned_upright(kind, orientation, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    noise(6, 4).save(path := tmp_path / "picture", kind, exif=exif)
    with Image.open(path) as stored:
        assert np.array_equal(pixels(path.read_bytes()), ImageOps.exif_transpose(stored))


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "ICO", "EPS", "PPM"])
def test_other_formats_reach_no_decoder(kind):
    with pytest.raises(BadPicture, match="PNG, JPEG, WebP and GIF"):
        measure(saved(PLAIN, kind), LIMIT)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_half_a_file_is_damaged(kind):
    data = saved(noise(64, 64), kind)
    with pytest.raises(BadPicture, match="damaged"):
        pixels(data[: len(data) // 2])


def test_any_damage_gives_pixels_or_that_error():
    rng, files = random.Random(0), [*LOSSLESS.values(), *LOSSY.values(), *GREYS.values()]
    layout, refused = Proportional(8, 1, 4).layout((16, 16)), 0
    for _ in range(1500):
        data = bytearray(rng.choice(files))
        for _ in range(rng.randint(1, 3)):
            place = rng.randrange(min(len(data), rng.choice([40, 200, 5000])))
            data[place : place + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
        try:
            measure(bytes(data), 1 << 16)
            assert [len(view) for view in develop(bytes(data), 1 << 16, layout)] == [3 * 16 * 16]
        except BadPicture:
            refused += 1
    assert 100 < refused < 1500


def png_header(width, height, animated=False):
    def chunk(name, body):
        return (
            struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        )

    data = b"\x89PNG\r\n\x1a\n" + chunk(
        b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0)
    )
    if animated:  # Its first frame is to be cleared afterwards.
        data += chunk(b"acTL", struct.pack(">II", 2, 0))
        data += chunk(b"fcTL", struct.pack(">IIIIIHHBB", 0, width, height, 0, 0, 1, 1, 1, 0))
    return data + chunk(b"IDAT", zlib.compress(bytes(100))) + chunk(b"IEND", b"")


def gif_with_a_large_frame(side):
    screen = b"GIF89a" + struct.pack("<HHBBB", 1, 1, 0, 0, 0) + b"\x21\xf9\x04\x08\0\0\0\0"
    return screen + b"," + struct.pack("<HHHHB", 0, 0, side, side, 0) + b"\x02\x02\x44\x01\0;"


@pytest.mark.parametrize(
    "data, words",
    [
        (png_header(9000, 9000), "9000 x 9000 passes .* 67108864 pixels .--image-max-pixels"),
        (png_header(20000, 20000), "--image-max-pixels"),
        (png_header(20000, 20000, animated=True), "--image-max-pixels"),
        (gif_with_a_large_frame(30000), "--image-max-pixels"),
        (png_header(1 << 25, 1), "65535 pixels on a side"),
        (LOSSY["progressive"] + b"\xff\xda" * 500, "500 scans"),
    ],
    ids=range(6),
)
def test_a_small_file_of_too_many_pixels_takes_no_memory(data, words):
    before = peak_memory(os.getpid(), reset=True)
    with pytest.raises(BadPicture, match=words):
        measure(data, LIMIT)
    assert peak_memory(os.getpid()) - before < 32 << 20
