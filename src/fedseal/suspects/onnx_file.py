"""Running an ONNX file."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fedseal.errors import CannotCheck, first_line, needs_extra
from fedseal.models.calls import Inputs
from fedseal.suspects.answers import Queryable
from fedseal.suspects.signature import (
    DeclaredInput,
    declared_shape,
    fit_inputs,
    fixed_batch_of,
)

_TYPES = {
    f"tensor({name})": np.dtype(name)
    for name in ("float16", "double", "uint8", "int32", "int64", "bool")
}


class OnnxModel(Queryable):
    """A model that ONNX Runtime runs on the CPU. It is loaded at the first query."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _session(self) -> Any:
        runtime = needs_extra("onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        try:
            return runtime.InferenceSession(self._path, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise CannotCheck(f"{self._path} cannot be run ({first_line(error)}).") from None

    @cached_property
    def _declared(self) -> list[DeclaredInput]:
        return [
            DeclaredInput(i.name, declared_shape(i.shape), _TYPES.get(i.type, np.float32))
            for i in self._session.get_inputs()
        ]

    def fixed_batch(self) -> int | None:
        return fixed_batch_of(self._declared)

    def infer(self, inputs: Inputs) -> Any:
        arrays = fit_inputs(self._declared, inputs)
        try:
            values = self._session.run(None, arrays)
        except Exception as error:  # its errors share no base class
            raise CannotCheck(f"The ONNX model failed ({first_line(error)}).") from None
        return {output.name: value for output, value in zip(self._session.get_outputs(), values)}
