"""The messages that server and nodes exchange, and how to read one that may be malformed."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from fedseal.models.weights import Weights

HELLO, JOIN, KEY = "query.fedseal_hello", "query.fedseal_join", "query.fedseal_key"
TRAIN = "train"


def content(weights: Weights | None = None, **values: Any) -> RecordDict:
    """Always a new record: one that is shared among messages would reach every node.

    A secret must be bytes, the one type that Flower does not log.
    """
    record = RecordDict({"fedseal": ConfigRecord(values)})
    if weights is not None:
        record["arrays"] = as_record(weights)
    return record


def as_record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({name: tensor.detach().cpu() for name, tensor in weights.items()})


def values_in(message: Message) -> Mapping[str, Any]:
    return message.content.config_records.get("fedseal", {}) if message.has_content() else {}


def from_record(record: ArrayRecord) -> Weights:
    return {name: torch.from_numpy(np.load(io.BytesIO(a.data))) for name, a in record.items()}


def weights_in(message: Message) -> Weights | None:
    """None unless the message holds exactly one readable set of arrays."""
    try:
        (record,) = message.content.array_records.values()
        return from_record(record)
    except (ValueError, TypeError, EOFError, MemoryError, OSError):
        return None


def greeting(nonce: bytes, node: int) -> bytes:
    """What a node signs. With the node's id in it, no other node can pass the answer on."""
    return f"fedseal hello {nonce.hex()} {node}".encode()
