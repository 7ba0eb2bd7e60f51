"""The options in PEFT's adapter_config.json: which are understood, and what scale they give."""

import math
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from fedseal.errors import CannotCheck

Settings = Mapping[str, Any]
_TYPES = ("LORA", "ADALORA", "TRAINABLE_TOKENS")
_APPLIED = """peft_type lora_alpha alpha_pattern use_rslora fan_in_fan_out init_r init_lora_weights
    trainable_token_indices token_indices"""
_SHOWN_BY_THE_TENSORS = """r rank_pattern target_modules exclude_modules layers_to_transform
    layers_pattern modules_to_save bias lora_bias use_dora ensure_weight_tying"""
_WITHOUT_EFFECT = """task_type auto_mapping peft_version base_model_name_or_path revision
    inference_mode runtime_config lora_dropout megatron_core qalora_group_size eva_config
    init_weights target_r tinit tfinal deltaT beta1 beta2 orth_reg_weight total_step"""
_UNDERSTOOD = {*_APPLIED.split(), *_SHOWN_BY_THE_TENSORS.split(), *_WITHOUT_EFFECT.split()}
# The others, such as PiSSA, move a part of the frozen weights into the adapter.
_STARTS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


def refuse(cause: str) -> NoReturn:
    raise CannotCheck(
        f"fedseal cannot merge an adapter with {cause}. Merge it with the library that made it, "
        "and give the merged model."
    )


def require_understood(settings: Settings) -> None:
    """An option that is set and unknown may change the merge, so it is refused."""
    kind = settings.get("peft_type")
    if kind is not None and kind not in _TYPES:
        refuse(f"peft_type {str(getattr(kind, 'value', kind))[:40]}")
    if (start := settings.get("init_lora_weights")) not in _STARTS_THAT_KEEP_THE_BASE:
        refuse(f"init_lora_weights {str(start)[:40]}")
    for option, value in settings.items():
        if value and option not in _UNDERSTOOD:
            refuse(f"the option {option[:40]}")


def scale_of(settings: Settings, layer: str, rank: int, is_adalora: bool) -> float:
    """What a layer's product of factors is multiplied by."""
    alpha = _alpha(settings, layer)
    if not is_adalora:
        return alpha / (math.sqrt(max(rank, 1)) if settings.get("use_rslora") else max(rank, 1))
    # AdaLoRA keeps the scale that it began with, however many ranks it has pruned since.
    first_rank = settings.get("init_r")
    if not isinstance(first_rank, int):
        refuse("AdaLoRA's lora_E and no init_r")
    return (alpha if alpha > 0 else first_rank) / (first_rank + 1e-5)


def _alpha(settings: Settings, layer: str) -> float:
    alpha, patterns = settings.get("lora_alpha"), settings.get("alpha_pattern")
    if settings.get("peft_type") == "ADALORA" or not isinstance(patterns, dict):
        patterns = {}
    for pattern, value in patterns.items():
        # PEFT allows any regular expression here, but a stranger's could run for ever.
        literal = pattern.replace("\\.", ".").removesuffix("$")
        if not re.fullmatch(r"\^?[\w.-]+", literal):
            refuse("an alpha_pattern that is not a list of names")
        if literal == f"^{layer}" or f".{layer}".endswith(f".{literal}"):
            alpha = value
            break
    if not isinstance(alpha, int | float):
        raise CannotCheck(
            "The adapter cannot be merged without its lora_alpha. Give its folder, with "
            "adapter_config.json."
        )
    return alpha


def token_rows(settings: Settings, layer: str) -> list[int] | None:
    """The rows of an embedding that were trained. A layer that is only tied to one has none."""
    rows = settings.get("trainable_token_indices") or settings.get("token_indices")
    if not rows:
        refuse("trained tokens and no trainable_token_indices")
    if isinstance(rows, dict):
        rows = next((own for name, own in rows.items() if layer.endswith(name)), None)
    if rows is not None and not (isinstance(rows, list) and all(type(n) is int for n in rows)):
        refuse("trainable_token_indices that are not a list of numbers")
    return rows
