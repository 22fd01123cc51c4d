"""Compiles the kernels, one library for each instruction set of the platform.

The package's build hook calls this. It needs only Python and a C compiler (`CC`, `CFLAGS`), so in
a bare source tree, `python kernels/shardline/kernels/cpu/build.py` does the same.
"""

import os
import platform
import runpy
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

FOLDER = Path(__file__).parent
_FLAGS = ["-std=gnu11", "-O2", "-ftree-vectorize", "-fno-math-errno", "-fno-strict-aliasing"]
_LINK = ["-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-lm"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]


def instruction_sets(machine: str = platform.machine()) -> dict[str, list[str]]:
    """Each one's compiler flags, slowest first. A processor that runs one runs those before it."""
    if machine in ("x86_64", "amd64"):
        return {"portable": [], "avx2": _AVX2, "avx512": _AVX512}
    if machine in ("aarch64", "arm64"):
        return {"portable": [], "neon": ["-march=armv8.2-a+dotprod"]}
    return {"portable": []}


def library_path(name: str, folder: Path = FOLDER) -> Path:
    return folder / f"libkernels-{name}.so"


def build(folder: Path = FOLDER, machine: str = platform.machine()) -> list[Path]:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    extra = shlex.split(os.environ.get("CFLAGS", ""))
    sets = instruction_sets(machine)

    def compile_one(name: str) -> Path:
        # A running server may have the old library mapped, so it is replaced, not overwritten.
        fresh = library_path(f"{name}-{os.getpid()}", folder)
        flags = [*_FLAGS, f"-DISA_{name}", f"-I{made}", *sets[name], *extra]
        source = FOLDER / "csrc" / "kernels.c"
        subprocess.run([*compiler, *flags, str(source), *_LINK, "-o", str(fresh)], check=True)
        return fresh.replace(library_path(name, folder))

    with TemporaryDirectory() as made, ThreadPoolExecutor() as compilers:
        Path(made, "records.h").write_text(runpy.run_path(f"{FOLDER}/../records.py")["c_header"]())
        return list(compilers.map(compile_one, sets))


if __name__ == "__main__":
    build()
