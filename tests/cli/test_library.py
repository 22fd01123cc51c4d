"""Which models a server finds, and the flags that each one gets."""

import os
import random
from pathlib import Path

import pytest
from huggingface_hub import constants

from shardline.cli import commands
from shardline.cli.flags import SERVE
from shardline.cli.parser import IGNORED, parse
from shardline.cli.preset_file import read_presets
from shardline.gateway.models.listing import ListingError


@pytest.fixture
def scan(run, tmp_path, monkeypatch):
    """Makes empty files and presets, and gives the listings by name. `open` gives their options."""
    found = []
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(commands, "_open", lambda options: options)
    monkeypatch.setattr(
        "shardline.gateway.serve.serve", lambda *given: found.append(given[2].scan()) or 0
    )
    monkeypatch.chdir(tmp_path)

    def scan(*flags, files=(), presets=None, status=0):
        for file in map(Path, files):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        if presets:
            Path("presets.ini").write_text(presets)
            flags = (*flags, "--models-preset", "presets.ini")
        scan.log = run("serve", *flags, status=status).err
        return scan.log if status else {each.name: each for each in found.pop()}

    return scan


def test_a_folder_gives_its_files_and_its_folders_but_no_companions(scan, tmp_path):
    models = {
        "one": "one.gguf",
        "é 2.5": "é 2.5.gguf",
        "seeing": "seeing/m-Q8_0.gguf",
        "split": "split/m-00001-of-00002.gguf",
    }
    others = ["._one.gguf", "mmproj-F16.gguf", "mtp-one.gguf", "notes.txt", "empty/readme.md"]
    others += ["seeing/mmproj-F16.gguf", "split/m-00002-of-00002.gguf", "forged\nline.gguf"]
    others += [os.fsdecode(b"\xff.gguf")]
    listed = scan("--models-dir", "m", files=[f"m/{f}" for f in (*models.values(), *others)])
    paths = {name: each.open()["model"] for name, each in listed.items()}
    assert paths == {name: tmp_path / "m" / file for name, file in models.items()}
    assert "\nline" not in scan.log


def test_the_cache_gives_whole_models_which_load_offline_and_take_presets(scan):
    cached = ["m-Q8_0.gguf", "m-UD-Q4_K_XL.gguf", "m-F16-00001-of-00002.gguf", "mmproj-BF16.gguf"]
    files = [f"hub/models--u--r/snapshots/c/{file}" for file in cached]
    files += ["hub/models--u--s/snapshots/c/config.json", "assets/shardline/u--s/c-1/s-Q8_0.gguf"]
    listed = scan(files=files)
    assert list(listed) == ["u/r:Q4_K_XL", "u/r:Q8_0", "u/s:Q8_0"]
    assert all(each.open()["offline"] and each.open()["model"] == n for n, each in listed.items())
    presets = "[u/r:ud-q4_k_xl]\nc = 7\n[mine]\nhf = u/r:Q8_0\ndedup-cache-models = true"
    listed = scan(presets=presets)
    assert list(listed) == ["mine", "u/r:Q4_K_XL", "u/s:Q8_0"]
    assert listed["u/r:Q4_K_XL"].open()["pool_tokens"] == 7


def test_a_preset_of_a_cached_repository_is_listed_with_its_projector(scan):
    files = [f"hub/models--u--r/snapshots/c/{file}.gguf" for file in ("m-Q8_0", "mmproj-F16")]
    files.append("hub/models--u--s/snapshots/c/m-Q8_0.gguf")
    lines = {"bare": "u/r", "tag": "u/r:q8_0", "file": "u/r\nhff = m-Q8_0.gguf", "text": "u/s"}
    presets = "".join(f"[{name}]\nhf = {line}\n" for name, line in lines.items())
    seeing = {
        name for name, each in scan(files=files, presets=presets).items() if each.has_projector
    }
    assert seeing == {"bare", "tag", "file", "u/r:Q8_0"}


def test_the_command_line_beats_a_section_the_star_and_a_variable(scan, monkeypatch):
    for name in ("TOP_K", "CTX_SIZE", "N_PREDICT", "N_PARALLEL"):
        monkeypatch.setenv(f"LLAMA_ARG_{name}", "4")
    presets = "version = 1\n[*]\ntop-k=3\nc=3\nn=3\n[a]\ntop-k=2\nLLAMA_ARG_CTX_SIZE=2\nport=1\n"
    flags = ("--models-dir", "m", "--top-k", 1, "--alias", "all")
    listed = scan(*flags, files=["m/a.gguf", "m/b.gguf"], presets=presets)
    keys = ("top_k", "pool_tokens", "max_tokens", "max_running", "aliases")
    assert [listed["a"].open()[key] for key in keys] == [1, 2, 3, 4, ("a",)]
    assert [listed["b"].open()[key] for key in keys] == [1, 3, 3, 4, ("b",)]
    assert "cannot set what all models share: port" in scan.log


def test_a_bad_section_fails_only_its_model(scan):
    listed = scan(presets="[a]\nm=a.gguf\n[b]\nm=b.gguf\nctx-siz=1\n[c]\nc=1\n[d]\nm=d\nslots=2")
    assert listed["a"].open()["model"].name == "a.gguf"
    for name, cause in (("b", "line 5.*--ctx-size"), ("c", "names no file"), ("d", "on or off")):
        with pytest.raises(ListingError, match=cause):
            listed[name].open()


@pytest.mark.parametrize(
    ("flags", "presets", "cause"),
    [
        ((), None, "name a model"),
        (("--models-dir", "absent"), None, "No such file"),
        (("--models-preset", "absent"), None, "--models-preset: cannot read"),
        ((), "[a]\njinja", "line 2: expected"),
        ((), "[*]\nc = many", "line 2: -c: expected a whole number"),
        ((), "[a]\nm=a\nalias=b\n[b]\nm=b", "alias 'b' of a"),
        (("--models-max", 1), "[*]\nload-on-startup=1\n[a]\nm=a\n[b]\nm=b", "--models-max is 1"),
    ],
)
def test_what_stops_the_start_is_named(scan, flags, presets, cause):
    assert cause in scan(*flags, presets=presets, status=1)


def test_a_preset_means_what_its_flags_do_however_it_is_saved(tmp_path):
    lines = {
        ("n-gpu-layers", "-1"): "-ngl -1",
        ("top_k", "7"): "--top-k 7",
        ("no-slots", "true"): "--no-slots",
        ("no-cache-prompt", "false"): "--cache-prompt",
        ("LLAMA_ARG_KV_OFFLOAD", "0"): "-nkvo",
        ("ot", "exps=CPU"): "-ot exps=CPU",
        ("chat-template-kwargs", '{"a":[1]}'): '--chat-template-kwargs {"a":[1]}',
        ("no-mmap", "1"): "--no-mmap",
        ("jinja", "true"): "--jinja",
    }
    rng, file = random.Random(0), tmp_path / "presets.ini"

    def gap():
        return rng.choice(["", " ", "\t "])

    for _ in range(40):
        chosen = rng.sample(list(lines), rng.randrange(1, len(lines)))
        parts = [f"[{gap()}m{gap()}]", *(f"{key}{gap()}={gap()}{value}" for key, value in chosen)]
        newline = rng.choice(["\n", "\r\n", "\r"])
        ends = ["", "; a = [b]", "# é", newline]
        text = newline.join(gap() + part + gap() + rng.choice(ends) for part in parts)
        file.write_bytes(text.encode(rng.choice(["utf-8", "utf-8-sig"])))
        [preset] = read_presets(file).values()
        expected = parse(SERVE, " ".join(map(lines.get, chosen)).split(), {})
        assert not preset.faults and preset.options == {IGNORED: [], **expected}
        assert parse(SERVE, preset.arguments, {}) == expected
