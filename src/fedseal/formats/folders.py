"""Hugging Face folders: a whole model, in one file or in shards, or a PEFT adapter."""

from pathlib import Path

from fedseal.errors import CannotCheck
from fedseal.formats.files.table import read_file, weight_suffixes
from fedseal.formats.meta_shards import is_meta_shard, read_meta_shards
from fedseal.formats.stored_model import StoredModel, read_settings
from fedseal.models.lora import is_in_adapted_layer

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_META_CONFIG = "params.json"
INDEX = ".index.json"
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_WHOLE_MODELS = (
    "model.safetensors",
    f"model.safetensors{INDEX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{INDEX}",
)
_USUAL_NAMES = (_WHOLE_MODELS, _ADAPTERS)
NOT_WEIGHTS = ("training_args", "optimizer", "scheduler", "scaler", "rng_state")


def main_files(folder: Path) -> list[Path]:
    """The file or index that transformers would load, and an adapter's file if there is one."""
    present = ([folder / n for n in names if (folder / n).exists()] for names in _USUAL_NAMES)
    if found := [files[0] for files in present if files]:
        return found
    for pattern in (f"[!.]*{INDEX}", "[!.]*", "[!.]*/[!.]*"):
        found = [
            file
            for file in sorted(folder.glob(pattern))
            if file.name.lower().endswith((*weight_suffixes(), INDEX))
            and not file.name.startswith(NOT_WEIGHTS)
        ]
        if len(found) > 1:
            listed = ", ".join(str(file.relative_to(folder)) for file in found[:4])
            raise CannotCheck(f"{folder} holds several models, such as {listed}. Name one file.")
        if found:
            return found
    raise CannotCheck(f"The folder {folder} holds no weights file.")


def shards_of(file: Path) -> list[Path]:
    """The files that an index lists. Any other file is its own only shard."""
    return listed_shards(file) if file.name.endswith(INDEX) else [file]


def listed_shards(file: Path) -> list[Path]:
    """The files that an index lists, whatever the index is named."""
    places = read_settings(file).get("weight_map")
    if not (isinstance(places, dict) and places):
        raise CannotCheck(f"{file} is damaged: it has no weight_map.")
    names = sorted(set(map(str, places.values())))
    for name in names:
        if Path(name).name != name:
            raise CannotCheck(f"{file} names a shard outside its folder, which is not read.")
        if not (file.parent / name).is_file():
            raise CannotCheck(f"{file} lists the shard {name}, which is missing.")
    return [file.parent / name for name in names]


def read_with_settings(files: list[Path]) -> StoredModel:
    """The files' tensors, and the settings that lie beside them."""
    model = StoredModel({})
    for file in files:
        shards = shards_of(file)
        model.files += [] if shards == [file] else [file]
        for shard in map(read_meta_shards if is_meta_shard(file) else read_file, shards):
            if hidden := {n: e for n, e in model.entries.items() if n in shard.entries}:
                model.others.append(StoredModel(hidden, place=str(files[0])))
            model.entries |= shard.entries
            model.about |= shard.about
            model.files += shard.files
    is_adapter = files[-1].stem == "adapter_model" or any(map(is_in_adapted_layer, model.entries))
    is_metas = files[0].name.startswith("consolidated") and not files[0].with_name(CONFIG).exists()
    config = _META_CONFIG if is_metas else CONFIG
    for name, settings in ((config, model.config), (ADAPTER_CONFIG, model.adapter_config)):
        if (path := files[0].with_name(name)).exists() and (name == config or is_adapter):
            settings |= read_settings(path)
            model.files.append(path)
    return model
