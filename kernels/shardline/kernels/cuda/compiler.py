"""Compiles kernels with NVRTC, which needs no GPU, and keeps the results on disk."""

import ctypes
import hashlib
import logging
import os
import re
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
from gguf import quants

from shardline.kernels.cuda import wgmma
from shardline.kernels.cuda.launch import Module
from shardline.kernels.cuda.records import c_header
from shardline.kernels.cuda.target import Target

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "src"


@cache
def sources() -> dict[str, str]:
    files = {path.name: path.read_text() for path in sorted(SOURCES.glob("*.cu*"))}
    made = {"codebooks.cuh": _codebooks(), "records.h": c_header(), "wgmma.cuh": wgmma.c_header()}
    return files | made


def source_of(module: Module, target: Target) -> str:
    macros = (*module.macros, ("HOPPER", int(target.hopper)))
    return "".join(f"#define {k} {v}\n" for k, v in macros) + f'#include "{module.file}"\n'


class Compiler:
    """Safe to use from several threads, which then compile at once."""

    def __init__(self, nvrtc_library: str, target: Target, cache_folder: Path) -> None:
        self._nvrtc, self._target, self._folder = ctypes.CDLL(nvrtc_library), target, cache_folder
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self._identity = repr((major.value, minor.value, target.capability, sources())).encode()

    def cubin(self, module: Module) -> bytes:
        source = source_of(module, self._target)
        digest = hashlib.sha256(self._identity + source.encode()).hexdigest()[:32]
        path = self._folder / f"{Path(module.file).stem}-{digest}.cubin"
        if not path.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            cubin = self._compile(source)
            with tempfile.NamedTemporaryFile(dir=self._folder, delete=False) as partial:
                partial.write(cubin)
            os.replace(partial.name, path)
        return path.read_bytes()

    def _compile(self, source: str) -> bytes:
        program, files = ctypes.c_void_p(), sources()
        self._nvrtc.nvrtcCreateProgram(
            ctypes.byref(program),
            source.encode(),
            b"kernel.cu",
            len(files),
            _strings(files.values()),
            _strings(files),
        )
        architecture = f"sm_{self._target.capability}{'a' * self._target.warpgroups}"
        options = [f"-arch={architecture}", "-std=c++17", "-default-device"]
        try:
            failed = self._nvrtc.nvrtcCompileProgram(program, len(options), _strings(options))
            report = self._result(program, "ProgramLog").decode()
            if failed:
                raise RuntimeError(f"NVRTC could not compile:\n{source}{report}")
            if slow := re.search("Potential Performance Loss: (.*)", report):
                log.warning("A kernel will be slow: %s. Its source is %r", slow[1], source)
            return self._result(program, "CUBIN")
        finally:
            self._nvrtc.nvrtcDestroyProgram(ctypes.byref(program))

    def _result(self, program: ctypes.c_void_p, name: str) -> bytes:
        size = ctypes.c_size_t()
        self._nvrtc[f"nvrtcGet{name}Size"](program, ctypes.byref(size))
        result = ctypes.create_string_buffer(size.value)
        self._nvrtc[f"nvrtcGet{name}"](program, result)
        return result.raw


def _strings(texts: Iterable[str]) -> "ctypes.Array[ctypes.c_char_p]":
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)


def _codebooks() -> str:
    """The `gguf` package's tables, as bytes packed into words."""

    def array(name: str, values: object) -> str:
        words = ", ".join(f"{w}u" for w in np.asarray(values, np.uint8).ravel().view(np.uint32))
        return f"__device__ __align__(16) u32 {name}[] = {{{words}}};\n"

    text = '#pragma once\n#include "ptx.cuh"\n'
    for table in (quants.IQ4_NL, quants.MXFP4):
        text += array(f"{table.__name__}_SIZES", np.abs(table.kvalues))
    for book in (quants.IQ2_XXS, quants.IQ2_XS, quants.IQ2_S, quants.IQ3_XXS, quants.IQ3_S):
        book.init_grid()  # type: ignore[no-untyped-call]
        text += array(f"{book.__name__}_GRID", book.grid)
    return text
