"""The messages that server and nodes exchange, and how to read one that may be malformed."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict
from torch import Tensor

from fedseal.models.weights import Weights


def query(name: str) -> str:
    """The type of the messages for one of fedseal's handlers on a node."""
    return f"query.fedseal_{name}"


HELLO, JOIN, KEY, FINISH = query("hello"), query("join"), query("key"), query("finish")
FROZEN = "fedseal-frozen"
"""The record of frozen tensors, for a node that lacks them."""
# These go in the strategy's own ConfigRecord, because Flower's mods admit no second one.
PREFIX = "fedseal-"
ROUND, FEDERATION, WANTS_METRICS = f"{PREFIX}round", f"{PREFIX}federation", f"{PREFIX}metrics"


def content(weights: Weights | None = None, **values: Any) -> RecordDict:
    """Always a new record: one that is shared among messages would reach every node.

    A secret must be bytes, the one type that Flower does not log.
    """
    record = RecordDict({"fedseal": ConfigRecord(values)})
    if weights is not None:
        record["arrays"] = as_record(weights)
    return record


def as_record(weights: Mapping[str, Tensor]) -> ArrayRecord:
    """NumPy has no bfloat16, so that travels as float32, which holds it exactly."""
    plain = {n: t.float() if t.dtype == torch.bfloat16 else t for n, t in weights.items()}
    return ArrayRecord({name: tensor.detach().cpu() for name, tensor in plain.items()})


def in_form_of(weights: Mapping[str, Tensor], form: ArrayRecord) -> ArrayRecord:
    """The arrays of `form` in its order and types, since some strategies match by position.

    Those that `weights` lacks are taken from `form` as they are.
    """
    changed = as_record({name: tensor for name, tensor in weights.items() if name in form})
    return ArrayRecord(
        {name: _as_type(changed.get(name, array), array.dtype) for name, array in form.items()}
    )


def _as_type(array: Array, dtype: str) -> Array:
    return array if array.dtype == dtype else Array(array.numpy().astype(dtype))


def values_in(message: Message) -> Mapping[str, Any]:
    return message.content.config_records.get("fedseal", {}) if message.has_content() else {}


def config_in(message: Message) -> dict[str, Any]:
    records = message.content.config_records.values()
    return {name: value for record in records for name, value in record.items()}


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


def failure_of(reply: Message) -> str:
    """A node's error as one short line, since a node may write anything there."""
    words = str(reply.error.reason or "").split() if reply.has_error() else []
    return f"It said: {' '.join(words)[-400:]!r}" if words else ""
