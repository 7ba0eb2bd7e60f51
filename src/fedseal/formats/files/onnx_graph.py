"""An ONNX file's weights, under the names and in the shapes that they had in PyTorch."""

import ast
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedseal.errors import CannotCheck, first_line, needs_extra
from fedseal.formats.files.file_format import FileFormat, Header
from fedseal.formats.lazy_weights import Entries, LazyTensor
from fedseal.formats.quantised import scaled
from fedseal.formats.stored_model import StoredModel, cannot_read

MAX_BYTES = 2 << 30  # protobuf's own limit; larger models keep their weights in other files
_INTEGER_TYPES = {2, 3, 4, 5, 6, 7, 9, 12, 13, 21, 22}
_TEXT_AND_COMPLEX_TYPES = {0, 8, 14, 15}
_PARAMETER = re.compile(r"[\w.-]*(weight|bias)")
_PRODUCTS = ("MatMul", "MatMulInteger", "DynamicQuantizeMatMul", "MatMulIntegerToFloat")
_CONVOLUTIONS = ("Conv", "ConvInteger", "ConvTranspose")
_PASSING_ON = ("Cast", "Identity", "DequantizeLinear")


def _recognises(header: Header) -> bool:
    """Protobuf has no magic number."""
    return header.path.suffix.lower() == ".onnx"


def _read_model(path: Path) -> StoredModel:
    onnx = needs_extra("onnx")
    try:
        with path.open("rb") as file:
            if path.stat().st_size > MAX_BYTES or file.read(1) != b"\x08":  # its version field
                raise CannotCheck(f"{path} is truncated or not ONNX.")
        model = onnx.load(path, "protobuf", load_external_data=False)
    except CannotCheck:
        raise
    except OSError as error:
        raise cannot_read(path, error) from None
    except Exception as error:  # protobuf's errors share no base class
        raise CannotCheck(f"{path} is truncated or not ONNX ({first_line(error)}).") from None
    locations = {_external(tensor).get("location", "") for tensor in _tensors_in(model)} - {""}
    files = [path, *(_beside(path, location) for location in sorted(locations))]
    return StoredModel(_Graph(path, model.graph).weights(), files)


def _tensors_in(message: Any) -> Any:
    """Every tensor, also in subgraphs and attributes, since any may name an external file."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors_in(part)


def _external(tensor: Any) -> dict[str, str]:
    return {pair.key: pair.value for pair in tensor.external_data} if tensor.data_location else {}


def _beside(model: Path, location: str) -> Path:
    file = model.parent / location
    # In a Hugging Face cache, the model and its data are both links into one other folder.
    homes = (model.parent.resolve(), model.resolve().parent)
    if "\0" in location or not any(file.resolve().is_relative_to(home) for home in homes):
        raise CannotCheck(f"{model} keeps weights outside its folder, which are not read.")
    if not file.is_file():
        raise CannotCheck(f"{model} keeps its weights in {file}, which is missing.")
    return file


def _read(path: Path, stored: Any) -> Tensor:
    onnx = needs_extra("onnx")
    if place := _external(stored):
        file = _beside(path, place.get("location", ""))
        size, offset = file.stat().st_size, int(place.get("offset", 0))
        with file.open("rb") as data:
            data.seek(offset)
            content = data.read(min(int(place.get("length", size)), size))
        stored = onnx.TensorProto(dims=stored.dims, data_type=stored.data_type, raw_data=content)
    values = onnx.numpy_helper.to_array(stored)
    return torch.from_numpy(values.copy() if values.dtype.isbuiltin == 1 else np.float32(values))


def _attribute(node: Any, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _has_folded_norm(node: Any, tensor: str) -> bool:
    """The newer exporter notes that on the node. The older one gives the tensor a new name."""
    noted = any("FuseBatchNorm" in note.value for note in node.metadata_props)
    return noted or (node.op_type in _CONVOLUTIONS and tensor.startswith("onnx::Conv"))


class _Graph:
    """An ONNX graph's stored tensors, and the nodes that use them."""

    def __init__(self, path: Path, graph: Any) -> None:
        self._nodes, self._users = graph.node, defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._users[name].append(node)
        self._stored = {
            tensor.name: LazyTensor(
                tuple(tensor.dims), partial(_read, path, tensor), tensor.data_type in _INTEGER_TYPES
            )
            for tensor in graph.initializer
            if tensor.data_type not in _TEXT_AND_COMPLEX_TYPES
        }

    def weights(self) -> Entries:
        found: Entries = {}
        for name in self._stored:
            stem = name.removesuffix("_quantized")
            if f"{re.sub('_(scale|zero_point)$', '', name)}_quantized" in self._stored:
                continue
            user = self._user(name)
            entry = self._dequantised(name, stem, user)
            if user is not None and not _PARAMETER.fullmatch(stem):
                stem, entry = self._renamed(stem, entry, user)
            if user is not None and entry.shape and _has_folded_norm(user, name):
                doubt = f"The export folded a normalisation into {stem}, which rescales it."
                entry = replace(entry, doubt=doubt)
            found[name if stem in found else stem] = entry
        for node in self._nodes:  # the exporter keeps equal tensors once
            if node.op_type == "Identity" and node.input and node.input[0] in found and node.output:
                found.setdefault(node.output[0], found[node.input[0]])
        return found

    def _user(self, name: str) -> Any:
        """The first node that computes with a tensor."""
        for _ in range(len(_PASSING_ON) + 1):
            node = next(iter(self._users[name]), None)
            if node is None or node.op_type not in _PASSING_ON or not node.output:
                return node
            name = node.output[0]
        return None

    def _dequantised(self, name: str, stem: str, user: Any) -> LazyTensor:
        entry, parts = self._stored[name], [f"{stem}_scale", f"{stem}_zero_point"]
        axis = -1 if user is not None and user.op_type in _PRODUCTS else 0
        for node in self._users[name]:
            if node.op_type == "DequantizeLinear" and node.input[0] == name:
                parts, axis = [*node.input[1:], "", ""][:2], _attribute(node, "axis", 1)
        scale, zero = (self._along(part, axis, len(entry.shape)) for part in parts)
        return scaled(entry, scale, zero) if scale else entry

    def _along(self, name: str, axis: int, axes: int) -> LazyTensor | None:
        part = self._stored.get(name)
        if part is None or len(part.shape) != 1 or not axes:
            return part
        shape = [-1 if place == axis % axes else 1 for place in range(axes)]
        return replace(part, read=lambda: part.read().view(shape))

    def _renamed(self, name: str, entry: LazyTensor, node: Any) -> tuple[str, LazyTensor]:
        """Exporters give a new name to a tensor that they transposed or folded."""
        is_matrix, layer = len(entry.shape) == 2, self._layer_of(node)
        if is_matrix and (
            node.op_type in _PRODUCTS
            or (node.op_type == "Gemm" and not _attribute(node, "transB", 0))
        ):
            read = entry.read
            entry = replace(entry, shape=entry.shape[::-1], read=lambda: read().T)
        elif not (
            (is_matrix and node.op_type == "Gemm")
            or (entry.shape and node.op_type in _CONVOLUTIONS)
        ):
            return name, entry
        return f"{layer}.{'weight' if len(entry.shape) > 1 else 'bias'}" if layer else name, entry

    def _layer_of(self, node: Any) -> str | None:
        """From the bias that is added next, or else from the module that made the node."""
        follower = node
        for _ in range(4):  # quantisation puts a cast and a scaling in between
            for name in follower.input:
                # Equal biases are stored once, and then say nothing of the layer.
                if name in self._stored and name.endswith(".bias") and len(self._users[name]) == 1:
                    return name.removesuffix(".bias")
            users = [user for name in follower.output for user in self._users[name]]
            if len(users) != 1 or users[0].op_type not in ("Add", "Cast", "Mul"):
                break
            follower = users[0]
        for note in node.metadata_props:
            if note.key == "pkg.torch.onnx.name_scopes" and len(note.value) < 10_000:
                with suppress(ValueError, SyntaxError, IndexError, TypeError, RecursionError):
                    return str(ast.literal_eval(note.value)[-2]) or None
        return _module_path(node.name.split("/")[1:-1]) or None


def _module_path(scopes: list[str]) -> str:
    """The older exporter writes layer1.0.conv as /layer1/layer1.0/conv."""
    nested = [not following.startswith(f"{scope}.") for scope, following in pairwise(scopes)]
    return ".".join(scope for scope, keep in zip(scopes, [*nested, True]) if keep)


ONNX = FileFormat(".onnx", (".onnx",), _recognises, _read_model, holds_its_settings=True)
