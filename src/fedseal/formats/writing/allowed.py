"""The names of the files that libraries load beside a model's weights. No other file is copied."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

from fedseal.formats.files.table import weight_suffixes
from fedseal.formats.stored_model import read_settings

_SUPPORT_FILES = (
    # Settings. A pattern such as *_config.json would also match a training script's credentials.
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "params.json",
    "configuration.json",
    "open_clip_config.json",
    "model_index.json",
    "modular_model_index.json",
    "scheduler_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "config_setfit.json",
    "sentence_*_config.json",
    "router_config.json",
    "cnn_config.json",
    "lstm_config.json",
    "wordembedding_config.json",
    "*processor_config.json",
    # Tokenizers
    "tokenizer.json",
    "*tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "normalizer.json",
    "tekken.json",
    "*vocab.json",
    "vocab-???.json",
    "vocab.txt",
    "dict.txt",
    "merges.txt",
    "bpe.codes",
    "tokenizer.model",
    "tokenizer.model.v[0-9]",
    "spiece.model",
    "spm.model",
    "spm_char.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "*.spm",
    "*.tiktoken",
    "*.jinja",
    "chat_template.json",
    # The names of classes
    "labels.json",
    "labels.txt",
    "classes.json",
    "classes.txt",
    "id2label.json",
    "label2id.json",
)
_NOTICE = re.compile(r"(readme|licen[cs]e|notice|copying|use_policy)(\.md|\.txt|\.rst)?")
_SUPPORT_FOLDER = re.compile(r"\w*(tokenizer|processor|feature_extractor|chat_templates)(_\d+)?")
_UNREAD_SUFFIXES = (".h5", ".keras", ".msgpack", ".gguf", ".distcp")
_INDEX = re.compile(r".+\.(safetensors|bin)(\.\w+)?\.index(\.\w+)?\.json")
_LIBRARY_WEIGHTS = re.compile(
    r"(model|pytorch_model|adapter_model|diffusion_pytorch_model|pytorch_lora_weights)"
    r"(\.\w+)?(-\d+-of-\d+)?\.(safetensors|bin)(\..*json)?"
)
_TRAINING_STATE = re.compile(
    r"(training_args|optimizer|optim|scheduler|scaler|rng_state|random_states)([._-].*)?\.\w+"
    r"|.*_optim_states\.pt"
)
_SNAPSHOT_FOLDER = re.compile(r"checkpoints?([-_]\d+)?|global_step\d+|backups?|old|wandb|runs")
_RELATIVE_IMPORT = re.compile(r"^\s*from \.(\w+)\b|^\s*from \. import ([\w, ]+)", re.MULTILINE)
_CONTENT_HASH = re.compile(r"[0-9a-f]{30}")


def is_support_file(name: str) -> bool:
    name = name.lower()
    return bool(_NOTICE.fullmatch(name)) or any(fnmatchcase(name, p) for p in _SUPPORT_FILES)


def is_support_folder(name: str) -> bool:
    return bool(_SUPPORT_FOLDER.fullmatch(name))


def is_index(name: str) -> bool:
    return bool(_INDEX.fullmatch(name))


def may_be_weights(name: str) -> bool:
    suffixes = (*weight_suffixes(only_writable=True), ".pth.tar")
    return name.lower().endswith(suffixes) or is_index(name)


def is_foreign_weights(name: str) -> bool:
    """Whether a file holds weights in a form that fedseal cannot write."""
    return name.lower().endswith((*weight_suffixes(), *_UNREAD_SUFFIXES)) and not may_be_weights(
        name
    )


def could_be_loaded(name: str) -> bool:
    """Whether a library might take a file of this name for a part of the model beside it."""
    is_setting = is_support_file(name) and not _NOTICE.fullmatch(name.lower())
    return is_setting or may_be_weights(name) or is_foreign_weights(name)


def is_library_weights(name: str) -> bool:
    """Whether transformers, PEFT or diffusers loads weights of this name."""
    return bool(_LIBRARY_WEIGHTS.fullmatch(name))


def is_training_state(name: str) -> bool:
    return bool(_TRAINING_STATE.fullmatch(name))


def is_snapshot_folder(name: str) -> bool:
    """Whether a folder of this name, beside a finished model, holds earlier states of it."""
    return bool(_SNAPSHOT_FOLDER.fullmatch(name))


def leads_to_its_like(file: Path) -> bool:
    """Whether a file is no link, or links to a file of its kind or into a download cache."""
    if not file.is_symlink():
        return True
    target = file.resolve()
    is_sibling = target.parent == file.parent.resolve() and target.suffix == file.suffix != ""
    is_alike = is_sibling or target.name == file.name or is_support_file(target.name)
    return is_alike or bool(_CONTENT_HASH.search(target.name))


def components_in(folder: Path) -> set[Path]:
    """The subfolders that a diffusers or sentence-transformers pipeline loads."""
    names: list[str] = []
    for index in ("model_index.json", "modular_model_index.json"):
        if (folder / index).is_file():
            listed = read_settings(folder / index).items()
            names += [name for name, kind in listed if isinstance(kind, list) and any(kind)]
    for router in ("router_config.json", "config.json"):
        if (folder / router).is_file() and "structure" in (found := _text(folder / router)):
            names += re.findall(r'"(\w+)"\s*:\s*"sentence_transformers\.', found)
    if (folder / "modules.json").is_file():
        names += re.findall(r'"path"\s*:\s*"([^"]+)"', _text(folder / "modules.json"))
    return {entry for entry in folder.iterdir() if entry.name in names and entry.is_dir()}


def code_named_by(settings_files: list[Path]) -> set[Path]:
    """The modules that settings name for `trust_remote_code`, and those that they import."""
    waiting = []
    for file in (file for file in settings_files if file.suffix == ".json"):
        text = _text(file)
        if '"auto_map"' in text or '"custom_pipelines"' in text or file.name == "modules.json":
            modules = re.findall(r'"(\w+)\.\w+"', text)
        elif file.name == "model_index.json":
            modules = re.findall(r'\[\s*"(\w+)"', text)
        else:
            continue
        folders = {file.parent, *components_in(file.parent)}
        waiting += [folder / f"{module}.py" for module in modules for folder in folders]
    found: set[Path] = set()
    while waiting:
        file = waiting.pop()
        if file not in found and file.is_file():
            found.add(file)
            imported = " ".join(" ".join(names) for names in _RELATIVE_IMPORT.findall(_text(file)))
            waiting += [file.with_name(f"{name}.py") for name in re.findall(r"\w+", imported)]
    return found


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace")
