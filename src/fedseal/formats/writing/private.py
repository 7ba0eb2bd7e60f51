"""Recognising what must never reach a recipient: credentials, and fedseal's own private files."""

import re
from pathlib import Path

_CREDENTIAL = re.compile(
    r"\bhf_[A-Za-z0-9]{30}|\bgh[pousr]_[A-Za-z0-9]{36}|\bgithub_pat_\w{40}|\bAKIA[A-Z0-9]{16}\b"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----\s*[A-Za-z0-9+/]{40}"
    r'|"format"\s*:\s*"fedseal-(key|claim)|"format"\s*:\s*"fedseal-keeper"'
)
_CREDENTIAL_NAME = re.compile(
    r"token|(.*_)?((auth|access|api|hub|hf)_token|(api|access|secret|private)_key|password|secret)",
    re.IGNORECASE,
)
_PRIVATE_MODEL = re.compile(r"(head-\d+|undefended)\.safetensors")
GLOBAL_MODEL = Path("models", "global.safetensors")


def holds_credential(text: str) -> bool:
    return bool(_CREDENTIAL.search(text))


def is_credential(name: object, value: object) -> bool:
    """Whether a setting is a token or a password, by its name or by its value."""
    if not (isinstance(value, str) and value):
        return False
    return bool(_CREDENTIAL_NAME.fullmatch(str(name))) or holds_credential(value)


def is_keeper(folder: Path) -> bool:
    return (folder / "secret.json").exists() and (folder / "record.jsonl").exists()


def is_run(folder: Path) -> bool:
    """Whether the simulator or a server keeps its keys and its state in this folder."""
    return (folder / "registry.json").exists() and any(
        (folder / name).exists() for name in ("keys", "checkpoint.safetensors")
    )


def is_private_model(file: Path) -> bool:
    """Whether a file is a client's own head, or the model that still holds clients' backdoors."""
    return bool(_PRIVATE_MODEL.fullmatch(file.name)) and file.with_name(GLOBAL_MODEL.name).exists()
