"""From a file or a preset, and overrides, to a checked experiment; and back to a file."""

import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedseal.errors import FedsealError, nearest
from fedseal.migrations.experiments import upgrade_experiment
from fedseal.schemes.catalogue import SCHEMES
from fedseal.simulation.data import sources
from fedseal.simulation.data.tables.listing import is_table, tables_in
from fedseal.simulation.experiment.settings import Experiment, experiment_type
from fedseal.simulation.experiment.table_defaults import table_defaults
from fedseal.storage import as_path, read_bytes, require_known_version

Tree = dict[str, Any]
Source = str | os.PathLike[str] | Mapping[str, Any]
PRESETS: dict[str, Tree] = tomllib.loads(Path(__file__).with_name("presets.toml").read_text())
_MAX_FILE_BYTES = 1 << 20
_MAY_CHANGE = ("federation.rounds", "fingerprint.budget_mb", "device", "engine")
# These lift refusals, which a stored run may meet anew. Its checkpoint checks the labels.
_MAY_CHANGE_OF_DATA = ("data.subfolders", "data.unseen_classes", "data.uneven_scales")


def load_experiment(source: Source, overrides: Mapping[str, Any] | None = None) -> Experiment:
    if isinstance(source, Mapping):
        given = _anchored(merged(source), Path.cwd())
    elif str(source) in PRESETS and not Path(source).is_file():
        given = _preset(str(source))
        if dict(flattened(overrides or {})).get("data.label") is not None:
            # The cap is the paper's, for its images, and would drop a table's rows unseen.
            given.get("data", {}).pop("max_per_client", None)
    elif is_table(as_path(source)) or tables_in(Path(source)):
        given = _anchored({"data": {"source": source}}, Path.cwd())
    elif as_path(source).exists():
        given = _anchored(upgrade_experiment(_read(Path(source))), Path(source).parent)
    else:
        raise FedsealError(
            f"{source} is neither a file nor a preset. {nearest(str(source), PRESETS)} "
            f"The presets are {', '.join(PRESETS)}."
        )
    given = merged(given, _anchored(merged(overrides or {}), Path.cwd()))
    require_known_version(given.get("version"), "The experiment")
    plain = experiment_type().checked(given)
    papers = {scheme.section: scheme.paper for scheme in SCHEMES.values() if scheme.section}
    preset = papers if plain.scheme.preset == "paper" else {}
    defaults = plain.chosen_scheme.experiment_defaults, table_defaults(plain)
    return experiment_type().checked(merged(*defaults, preset, given))


def _preset(name: str) -> Tree:
    own = dict(PRESETS[name])
    return merged(_preset(own.pop("extends")) if "extends" in own else {}, own)


def _read(path: Path) -> Tree:
    try:
        return tomllib.loads(
            read_bytes(path, "experiment file", _MAX_FILE_BYTES).decode("utf-8-sig")
        )
    except UnicodeDecodeError:
        raise FedsealError(
            f"{path} is not UTF-8 text, which TOML requires. Save it as UTF-8."
        ) from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FedsealError(
            f"{path} is not valid TOML: {error}. Write name = value, with plain spaces, a decimal "
            "point in numbers, and straight quotes around text ('single' ones for Windows paths)."
        ) from None


def flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def merged(*trees: Mapping[str, Any]) -> Tree:
    """Later trees win. Names may be dotted, as in {"federation.rounds": 5}."""
    result: Tree = {}
    for name, value in (item for tree in trees for item in flattened(tree)):
        *groups, leaf = name.split(".")
        node = result
        for group in groups:
            if not isinstance(node.get(group), dict):
                node[group] = {}
            node = node[group]
        if value == {}:
            node.setdefault(leaf, {})
        else:
            node[leaf] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return result


def _anchored(tree: Tree, folder: Path) -> Tree:
    """Paths made absolute, so that the stored experiment works from anywhere."""

    def absolute(path: Any) -> object:
        is_path = isinstance(path, str | os.PathLike)
        return str((folder / Path(path).expanduser()).resolve()) if is_path else path

    flat = dict(flattened(tree))
    if flat.get("data.source", "sample") not in sources.NAMES:
        flat["data.source"] = absolute(flat["data.source"])
    file, _, function = str(flat.get("model.name")).rpartition(":")
    if file.endswith(".py"):
        flat["model.name"] = f"{absolute(file)}:{function}"
    if isinstance(flat.get("triggers.files"), list | tuple):
        flat["triggers.files"] = [absolute(path) for path in flat["triggers.files"]]
    return merged(flat)


def parse_overrides(assignments: Iterable[str]) -> Tree:
    """`a.b=VALUE`, where a value that is not TOML is text, and `none` restores "not set"."""
    overrides: Tree = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not (name and equals):
            raise FedsealError(f"--set {assignment}: write NAME=VALUE, as in federation.rounds=5.")
        try:
            overrides[name] = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            if text.startswith("[") and text.endswith("]"):  # the shell took the quotes
                overrides[name] = [item.strip() for item in text[1:-1].split(",")]
            else:
                overrides[name] = None if text == "none" and name != "robwe.detector" else text
    return overrides


def to_toml(experiment: Experiment) -> str:
    return tomli_w.dumps(experiment.model_dump(mode="json", exclude_none=True))


def fixed_settings(experiment: Experiment) -> Tree:
    """By dotted name, the settings that may not change when a run resumes."""
    scheme = experiment.chosen_scheme
    free = {*_MAY_CHANGE, *(f"{scheme.section}.{name}" for name in scheme.settings_of_finish)}
    free.update(_MAY_CHANGE_OF_DATA)
    return {n: v for n, v in flattened(experiment.model_dump(mode="json")) if n not in free}
