"""Finds a server's models in the hub cache, `--models-dir` and `--models-preset`."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from shardline.cli.parser import BESIDE, GIVEN, IGNORED, Options, UsageError
from shardline.cli.preset_file import GLOBAL, Preset, read_presets
from shardline.cli.refusals import conflicts
from shardline.gateway.models.listing import Launch, Library, Listing, ListingError, Source
from shardline.hub.cache import cached_models, cached_with_projector
from shardline.hub.choice import choose_model, choose_projector, model_files
from shardline.hub.errors import HubError

log = logging.getLogger(__name__)

# What no preset can change, since there is one gateway and one Ray.
_SERVERS_OWN = re.compile(
    r"host|port|api_keys|file_keys|api_prefix|public_metrics|verbose|log_format|drain_timeout|"
    r"ray_address|list_devices|image_max_pixels|cors_.*|models_.*"
)
_MODELS_OWN = ("model", "hf_file", "mmproj", "aliases")  # none comes from the command line
_NOT_THE_NAME = re.compile(r"^mmproj[-._]|[-._](?:mmproj|ud|b?f16|f32|[it]?q\d\w*)(?![a-z0-9])")


@dataclass
class _Found:
    source: Source
    options: Options
    arguments: list[str]
    preset: Preset = field(default_factory=Preset)


def library(options: Options, launch: Callable[[Options], Launch]) -> Library:
    def scan() -> list[Listing]:
        try:
            return _scan(options, launch)
        except UsageError as error:
            raise ListingError(str(error)) from error

    names = {"models_max": "most", "models_autoload": "autoload", "models_margin": "margin_bytes"}
    return Library(scan, **{name: options[key] for key, name in names.items() if key in options})


def _scan(options: Options, launch: Callable[[Options], Launch]) -> list[Listing]:
    presets = read_presets(options["models_preset"]) if "models_preset" in options else {}
    for name, preset in presets.items():
        _drop_ignored(name, preset)
    shared = presets.pop(GLOBAL, Preset())
    if shared.faults:
        raise UsageError("\n".join(shared.faults))
    cached = cached_models()
    found = _find(cached, options.get("models_dir"), presets, shared)
    if not found and not options.keys() & {"models_dir", "models_preset"}:
        raise UsageError(
            "name a model, with -m FILE or -hf USER/REPO[:QUANT], "
            "or several, with --models-dir or --models-preset."
        )
    inherited = {key: value for key, value in options.items() if key not in _MODELS_OWN}
    given = {key: inherited[key] for key in options.get(GIVEN, ()) if key in inherited}
    listings, taken, seeing = [], set(found), cached_with_projector()
    for name, each in sorted(found.items()):
        merged = inherited | shared.options | each.options | each.preset.options | given
        faults = [*each.preset.faults, *conflicts(merged)]
        if "model" not in merged:
            faults.append("its preset names no file, with `model` or `hf-repo`.")
        aliases = tuple(alias for alias in merged.get("aliases", ()) if alias != name)
        if twice := taken.intersection(aliases):
            raise UsageError(f"The alias {min(twice)!r} of {name} is another model's too.")
        taken.update(aliases)
        for fault in faults:
            log.warning("%s cannot load: %s", name, fault)
        sees = bool(merged.keys() & {"mmproj", BESIDE} or _same_in_cache(merged, cached) & seeing)
        listings.append(
            Listing(
                name,
                partial(_open, launch, merged | {"aliases": (name, *aliases)}, faults),
                aliases,
                each.source,
                (*each.arguments, *shared.arguments, *each.preset.arguments),
                merged.get("load_on_startup", False),
                merged.get("sleep_seconds"),
                merged.get("stop_seconds"),
                merged.get("uses_projector", True) and sees,
            )
        )
    most, at_once = (
        options.get("models_max", Library.most),
        sum(x.load_on_startup for x in listings),
    )
    if at_once > most > 0:
        raise UsageError(f"{at_once} models have load-on-startup, but --models-max is {most}.")
    log.info("Models: %s", ", ".join(each.name for each in listings) or "none")
    return listings


def _find(
    cached: dict[str, str], folder: Path | None, presets: dict[str, Preset], shared: Preset
) -> dict[str, _Found]:
    """A folder's model displaces the cache's of the same name, and a preset adds to either."""
    found = {
        name: _Found("cache", {"model": name, "offline": True}, ["--hf-repo", name])
        for name in cached
    }
    for name, path, projector in _in_folder(folder) if folder else ():
        found[name] = _Found("models_dir", {"model": path}, ["--model", str(path)])
        if projector:
            found[name].options[BESIDE] = projector
            found[name].arguments += "--mmproj", str(projector)
    for name, preset in presets.items():
        merged = shared.options | preset.options
        if merged.get("hides_cached"):
            for each in _same_in_cache(merged, cached) - presets.keys():
                found.pop(each, None)
        name = name if name in found or _tagged(name) not in found else _tagged(name)
        base = found.get(name) if "model" not in preset.options else None
        options, arguments = (base.options, base.arguments) if base else ({}, [])
        found[name] = _Found("preset", options, arguments, preset)
    for name in [name for name in found if not (name and name.isprintable())]:
        log.warning("Skipping the model %a, whose name is not printable text.", name)
        del found[name]
    return found


def _in_folder(folder: Path) -> Iterator[tuple[str, Path, Path | None]]:
    """Names, with the files of the model and of its projector."""
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"--models-dir: cannot read {folder}: {error.strerror}.") from None
    for entry in filter(_is_shown, entries):
        try:
            if entry.is_dir():
                files = [each.name for each in filter(_is_shown, entry.iterdir())]
                if file := choose_model(files, ""):
                    projector = choose_projector(files, file)
                    yield entry.name, entry / file, entry / projector if projector else None
            elif model_files([entry.name]):
                own = [each.name for each in entries if _family(each) == _family(entry)]
                projector = choose_projector(own, entry.name)
                yield entry.stem, entry, folder / projector if projector else None
        except OSError as error:
            log.warning("Skipping %a: %s", str(entry), error.strerror)


def _family(path: Path) -> str:
    """What `NAME-Q4_K_M.gguf` shares with `mmproj-NAME-F16.gguf` and `NAME.mmproj-F16.gguf`."""
    return _NOT_THE_NAME.sub("", path.stem.lower())


def _is_shown(path: Path) -> bool:
    """macOS leaves a `._NAME.gguf` beside each file that it copies."""
    return not path.name.startswith(".") and path.name != "lost+found"


def _tagged(name: str) -> str:
    """As the cache's models are named: `user/repo:ud-q4_k_m` is `user/repo:Q4_K_M`."""
    repository, colon, quant = name.rpartition(":")
    return f"{repository}:{re.split('[-.]', quant)[-1].upper()}" if colon else name


def _same_in_cache(options: Options, cached: dict[str, str]) -> set[str]:
    if not isinstance(reference := options.get("model"), str):
        return set()
    repository, _, quant = reference.partition(":")
    files = {each: name for name, each in cached.items() if name.startswith(f"{repository}:")}
    chosen = options.get("hf_file") or choose_model(list(files), quant)
    return {files[chosen]} if chosen in files else set()


def _drop_ignored(name: str, preset: Preset) -> None:
    if ignored := preset.options.pop(IGNORED, None):
        log.info("These have no effect in the preset %a: %s", name, ", ".join(ignored))
    if servers := list(filter(_SERVERS_OWN.fullmatch, preset.options)):
        log.warning(
            "The preset %a cannot set what all models share: %s. Give that on the command line.",
            name,
            ", ".join(servers),
        )
        for key in servers:
            del preset.options[key]


def _open(launch: Callable[[Options], Launch], options: Options, faults: list[str]) -> Launch:
    if faults:
        raise ListingError(" ".join(faults))
    try:
        return launch(options)
    except (HubError, UsageError) as error:
        raise ListingError(str(error)) from error
