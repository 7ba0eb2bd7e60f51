"""A suspect that is an ONNX file."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fedseal.errors import CannotCheck, first_line
from fedseal.evidence.suspects.answers import BATCH, Signature, declared, needs_extra

_TYPES = {"tensor(float16)": np.float16, "tensor(double)": np.float64, "tensor(uint8)": np.uint8}


class OnnxModel:
    def __init__(self, path: Path) -> None:
        runtime = needs_extra("onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        try:
            self._session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise CannotCheck(f"{path} is truncated or not ONNX ({first_line(error)}).") from None
        inputs = self._session.get_inputs()
        if len(inputs) != 1:
            raise CannotCheck(f"{path} takes {len(inputs)} inputs, and a classifier takes one.")
        self._input = inputs[0].name
        self._signature = Signature(
            declared(inputs[0].shape), _TYPES.get(inputs[0].type, np.float32)
        )

    def ask(self, images: Tensor, classes: int) -> Tensor:
        return self._signature.ask(self._infer, images, classes, BATCH)

    def _infer(self, batch: np.ndarray) -> Any:
        try:
            return self._session.run(None, {self._input: batch})[0]
        except Exception as error:
            raise CannotCheck(f"The ONNX model failed ({first_line(error)}).") from None
