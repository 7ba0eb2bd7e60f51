"""A suspect behind the Open Inference Protocol (KServe v2), as Triton and MLServer speak it."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from fedseal.errors import CannotCheck
from fedseal.models.calls import Inputs
from fedseal.suspects.answers import BatchTooLarge, Queryable
from fedseal.suspects.batches import first_input
from fedseal.suspects.connection import Connection, Refused, Reply
from fedseal.suspects.signature import (
    DeclaredInput,
    declared_shape,
    fit_inputs,
    fixed_batch_of,
)

_MAY_BE_TOO_MANY = (400, 413, 422, 500)
_NO_METADATA = (400, 404, 405, 422, 501)
_JSON_LENGTH = "Inference-Header-Content-Length"
_TYPES = {
    "BOOL": np.dtype(bool),
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def names_a_model(connection: Connection) -> bool:
    return bool(re.search("/models/[^/]+", connection.path.removesuffix("/infer")))


def no_model_in(connection: Connection) -> str:
    return f"{_address(connection)} names no model. Write it as .../v2/models/NAME."


def _address(connection: Connection) -> str:
    return connection.name.rstrip("/").removesuffix("/infer")


class Endpoint(Queryable):
    """One model on an inference server."""

    def __init__(self, connection: Connection) -> None:
        if not names_a_model(connection):
            raise CannotCheck(no_model_in(connection))
        self._connection, self.name = connection, _address(connection)
        self._path = connection.path.removesuffix("/infer")

    @cached_property
    def _metadata(self) -> Any:
        """A server need not have any."""
        try:
            return self._connection.request("GET", self._path)
        except Refused as refusal:
            if refusal.status not in _NO_METADATA:
                raise
            return {}

    @cached_property
    def _declared(self) -> list[DeclaredInput]:
        try:
            return [
                DeclaredInput(str(i["name"]), declared_shape(i["shape"]), _TYPES[i["datatype"]])
                for i in self._metadata["inputs"]
            ]
        except (KeyError, TypeError):
            return []

    @cached_property
    def _half_outputs(self) -> bool:
        with suppress(KeyError, TypeError):
            return any(output["datatype"] == "FP16" for output in self._metadata["outputs"])
        return False

    def fixed_batch(self) -> int | None:
        return fixed_batch_of(self._declared)

    def infer(self, inputs: Inputs) -> Any:
        arrays = fit_inputs(self._declared or _undeclared(inputs), inputs)
        # The protocol has no way to state a largest batch.
        can_shrink = len(first_input(inputs)) > 1 and not self.fixed_batch()
        too_many = _MAY_BE_TOO_MANY if can_shrink else ()
        try:
            reply = self._connection.send(
                "POST", f"{self._path}/infer", too_many, **self._request(arrays)
            )
        except Refused as refusal:
            if "FP16" in str(refusal) and not self._half_outputs:  # no metadata told us
                self._half_outputs = True
                return self.infer(inputs)
            raise BatchTooLarge(str(refusal)) if refusal.status in too_many else refusal from None
        return self._outputs(reply)

    def _request(self, arrays: dict[str, np.ndarray]) -> dict[str, Any]:
        """JSON cannot carry FP16, so that goes by the protocol's extension for binary data."""
        binary = self._half_outputs or any(array.dtype == np.float16 for array in arrays.values())
        tensors = [
            {"name": name, "shape": array.shape, "datatype": _TYPE_NAMES[array.dtype]}
            | (
                {"parameters": {"binary_data_size": array.nbytes}}
                if binary
                else {"data": array.ravel().tolist()}
            )
            for name, array in arrays.items()
        ]
        if not binary:
            return {"json": {"inputs": tensors}}
        head = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": True}}).encode()
        return {
            "content": b"".join([head, *(array.tobytes() for array in arrays.values())]),
            "headers": {_JSON_LENGTH: str(len(head)), "Content-Type": "application/octet-stream"},
        }

    def _outputs(self, reply: Reply) -> dict[str, Any]:
        outputs: dict[str, Any] = {}
        try:
            start = int(reply.headers.get(_JSON_LENGTH, len(reply.content)))
            for output in self._connection.parsed(reply.content[:start]).get("outputs") or ():
                size = (output.get("parameters") or {}).get("binary_data_size", 0)
                name = str(output.get("name", len(outputs)))
                outputs[name] = _values(output, reply.content[start : start + size])
                start += size
        except (KeyError, TypeError, ValueError, AttributeError):
            raise CannotCheck(f"The outputs in the reply of {self.name} are malformed.") from None
        if not outputs:
            said = self._connection.quoted_error(reply.content)
            raise CannotCheck(f"The reply of {self.name} holds no outputs.{said}")
        return outputs


def _values(output: dict[str, Any], binary: bytes) -> np.ndarray | None:
    if binary and output["datatype"] not in _TYPES:
        return None
    data = np.frombuffer(binary, _TYPES[output["datatype"]]) if binary else np.array(output["data"])
    with suppress(KeyError, TypeError, ValueError):  # small servers often get the shape wrong
        return data.reshape(output["shape"])
    return data


def _undeclared(inputs: Inputs) -> list[DeclaredInput]:
    if isinstance(inputs, Tensor):
        inputs = {"input": inputs}
    elif not isinstance(inputs, Mapping):
        inputs = {f"input-{place}": tensor for place, tensor in enumerate(inputs)}
    return [
        DeclaredInput(name, (), np.float32 if tensor.is_floating_point() else np.int64)
        for name, tensor in inputs.items()
    ]
