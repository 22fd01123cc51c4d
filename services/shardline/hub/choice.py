"""Tells a repository's models from its other GGUF files by their names, and chooses one."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

DEFAULT_QUANT = "Q4_K_M"
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")
_DRAFT = "mtp|dflash2?|dspark|eagle3?|draft(?:s|er)?"
_DRAFT_FOLDER = re.compile(rf"(?:^|/)(?:{_DRAFT})/")
_COMPANION_NAME = re.compile(rf"mmproj|^(?:{_DRAFT}|imatrix)[-_.]")
_DRAFT_WORD = re.compile(rf"(?<![a-z0-9])(?:{_DRAFT})(?![a-z0-9])")
_QUANT_WORD = re.compile(r"(?<![a-z0-9])(?:[it]?q\d|mxfp4)")


def choose_model(files: Sequence[str], quant: str) -> str | None:
    """The first part of the model with this quant, or with the default one."""
    if quant:
        return _match_quant(model_files(files, quant), quant)
    models = model_files(files)
    return _match_quant(models, DEFAULT_QUANT) or next(iter(models), None)


def choose_projector(files: Sequence[str], model: str) -> str | None:
    """In the model's folder or else the nearest above it, the one with the closest bit count."""
    folders = PurePosixPath(model).parents

    def distance(file: str) -> tuple[int, int, str]:
        return folders.index(PurePosixPath(file).parent), abs(_bits(file) - _bits(model)), file

    near = (file for file in _first_parts(files) if PurePosixPath(file).parent in folders)
    projectors = (file for file in near if "mmproj" in PurePosixPath(file).name.lower())
    return min((file for file in projectors if file != model), key=distance, default=None)


def model_files(files: Sequence[str], quant: str = "") -> list[str]:
    """No projector, draft head or imatrix, and only the first part of a split."""
    models = sorted(file for file in _first_parts(files) if not _is_companion(file.lower()))
    # `m-Q8_0-MTP.gguf` is a head beside `m-Q4_K_M.gguf`. Where all are named so, or the quant
    # asks for it, it is a whole model that includes its head.
    plain = [file for file in models if not _DRAFT_WORD.search(PurePosixPath(file).name.lower())]
    return models if not plain or _DRAFT_WORD.search(quant.lower()) else plain


def quant_of(file: str) -> str:
    """The last word of its name, by which llama-server lists a cached model."""
    return re.split(r"[-./]", _PART.sub("", file)[: -len(".gguf")])[-1].upper()


def parts(file: str) -> list[str]:
    part = _PART.search(file)
    if part is None:
        return [file]
    count = max(int(part[2]), 1)
    return [_PART.sub(f"-{number:05}-of-{part[2]}", file) for number in range(1, count + 1)]


def _first_parts(files: Sequence[str]) -> list[str]:
    return [file for file in files if file.lower().endswith(".gguf") and parts(file)[0] == file]


def _bits(file: str) -> int:
    number = re.search(r"\d+", quant_of(file))
    return int(number[0]) if number else 0


def _is_companion(file: str) -> bool:
    name = PurePosixPath(file).name
    # `m-IQ3_M-imatrix.gguf` is a model that was quantized with one.
    is_imatrix = "imatrix" in name and not _QUANT_WORD.search(name)
    return bool(is_imatrix or _COMPANION_NAME.search(name) or _DRAFT_FOLDER.search(file))


def _match_quant(models: Sequence[str], quant: str) -> str | None:
    """The quant is a whole word of the path: F16 is not BF16, and Q4_K is not Q4_K_M."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?![a-z0-9_])", re.IGNORECASE)
    # The shortest name is the plain one, where a variant such as UD-Q4_K_M stands beside it.
    return min(filter(word.search, models), key=len, default=None)
