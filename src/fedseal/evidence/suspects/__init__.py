"""A suspect in any of its forms: weights to read, a model to question, or both."""

from fedseal.evidence.suspects.building import build_model, load_tokenizer
from fedseal.evidence.suspects.lazy_weights import LazyWeights
from fedseal.evidence.suspects.lora import LoraPair, lora_pairs
from fedseal.evidence.suspects.marked import marked_tensors
from fedseal.evidence.suspects.matching import Copy, find_copies
from fedseal.evidence.suspects.opening import Source, open_suspect
from fedseal.evidence.suspects.suspect import Suspect

__all__ = [
    "Copy",
    "LazyWeights",
    "LoraPair",
    "Source",
    "Suspect",
    "build_model",
    "find_copies",
    "load_tokenizer",
    "lora_pairs",
    "marked_tensors",
    "open_suspect",
]
