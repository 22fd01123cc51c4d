"""Compiles the CPU kernels into a wheel, or in place for an editable install."""

import runpy
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "shardline/kernels/cpu"


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = runpy.run_path(f"{self.root}/kernels/{PACKAGE}/build.py")["build"]
        if version == "editable":
            build()
            return
        self._folder = TemporaryDirectory()
        for library in build(Path(self._folder.name)):
            build_data["force_include"][str(library)] = f"{PACKAGE}/{library.name}"
        # ctypes loads the libraries, so they suit every Python on the platform.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")
