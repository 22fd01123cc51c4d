"""Python, C and CUDA agree on every struct that one fills and another reads."""

import shutil
import subprocess
from dataclasses import fields, is_dataclass

import numpy as np
import pytest

from shardline.kernels import records
from shardline.kernels.cpu import structs
from shardline.kernels.cpu.build import FOLDER
from shardline.kernels.cuda import records as cuda_records

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def declared(module, is_kind):
    return [v for v in vars(module).values() if is_kind(v) and v.__module__ == module.__name__]


def complaints(folder, header, source, layouts, sizes=()):
    """What the compiler says of these sizes, and of {struct: {field: (offset, size)}}."""
    claims = [f"sizeof({name}) == {size}" for name, size in sizes]
    for name, layout in layouts.items():
        claims.append(f"sizeof({name}) == {max(map(sum, layout.values()))}")
        for field, (offset, size) in layout.items():
            claims.append(f"__builtin_offsetof({name}, {field}) == {offset}")
            claims.append(f"sizeof((({name} *)0)->{field}) == {size}")
    source += "".join(f'\n_Static_assert({claim}, "{claim}");' for claim in claims)
    (folder / "records.h").write_text(header)
    command = ["cc", "-fsyntax-only", "-w", "-DISA_portable", f"-I{folder}", "-x", "c", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True).stderr


def test_the_header_and_numpy_lay_out_every_record_alike(tmp_path):
    layouts = {}
    for module in (records, cuda_records):
        for record in declared(module, lambda value: hasattr(value, "_fields")):
            dtype = np.dtype(records.codes(record))
            assert records.packer(record).size == dtype.itemsize
            layouts[record.__name__] = {
                name: (offset, kind.itemsize) for name, (kind, offset) in dtype.fields.items()
            }
    assert {"Sequence", "Output", "Edit", "Step"} < layouts.keys()
    assert not complaints(tmp_path, cuda_records.c_header(), '#include "records.h"', layouts)


def test_the_cpu_kernels_structs_have_the_fields_that_python_fills(tmp_path):
    def check(layouts):
        sizes = [("Block", structs.BLOCK_BYTES)]
        sizes += [(name, structs.CHOICE_BYTES) for name in ("Choice", "Group")]
        source = f'#include "{FOLDER}/csrc/kernels.c"'
        return complaints(tmp_path, records.c_header(), source, layouts, sizes)

    layouts = {
        struct.__name__: {field.name: (8 * i, 8) for i, field in enumerate(fields(struct))}
        for struct in declared(structs, is_dataclass)
        if struct is not structs.Vector  # a bare pointer in C
    }
    assert not check(layouts)
    step = layouts["Step"]
    swapped = step | {"tokens": step["pages"], "pages": step["tokens"]}
    assert "offsetof(Step, tokens)" in check({"Step": swapped})
