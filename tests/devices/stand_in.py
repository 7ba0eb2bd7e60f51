"""A device that is not the CPU and needs no GPU. It computes on the CPU, and refuses as a GPU does.

It uses PyTorch's slot for outside backends, which cannot be undone, so it needs its own process.
"""

import ctypes
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from importlib.resources import files
from types import ModuleType

import torch
import yaml
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
CPU = torch.device("cpu")
CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
DLPACK_TYPES = {"cpu": 1, NAME: 12}
# These change only a tensor's shape and strides, so the CPU's kernels do for any device.
LAYOUT_OPERATORS = """as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to
set_.source_Storage_storage_offset set_.source_Tensor""".split()  # noqa: SIM905
TAKE_INDICES_FROM_CPU = ("aten::index", "aten::_index_put_impl_")

capsule_address = ctypes.pythonapi.PyCapsule_GetPointer
capsule_address.restype = ctypes.c_void_p
capsule_address.argtypes = [ctypes.py_object, ctypes.c_char_p]


@cache
def operator(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def labelled(tensor, device):
    """The same memory, as a tensor of another device."""
    memory = tensor if tensor.numel() else torch.ones(1, dtype=tensor.dtype, device=CPU)
    with torch._C._AutoDispatchBelowAutograd():
        capsule = torch._C._to_dlpack(memory)
        place = (ctypes.c_int32 * 2).from_address(capsule_address(capsule, b"dltensor") + 8)
        place[:] = DLPACK_TYPES[device.type], device.index or 0
        other = torch._C._from_dlpack(capsule)
        if (other.shape, other.stride()) == (tensor.shape, tensor.stride()):
            return other
        return operator("as_strided").redispatch(CPU_KERNELS, other, tensor.shape, tensor.stride())


def on_cpu(tensor):
    if not tensor.numel():  # a kernel may resize it
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    return labelled(tensor, CPU)


def take_memory(tensor, of_cpu):
    new = labelled(of_cpu, tensor.device)
    operator("set_.source_Tensor").redispatch(CPU_KERNELS, tensor, new)
    return tensor


def mapped(change, value):
    if isinstance(value, list | tuple):
        return type(value)(mapped(change, item) for item in value)
    return change(value)


def kernels_in_pytorch():
    """For each operator, the backends that PyTorch's own table gives a kernel."""
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    entries = {
        entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)
    }

    def backends(entry):
        delegate = entries.get(entry.get("structured_delegate"), {})
        keys = [*entry.get("dispatch", ()), *delegate.get("dispatch", ())]
        if "ufunc_inner_loop" in entry | delegate:
            keys.append("CPU, CUDA")
        return {backend.strip() for key in keys for backend in key.split(",")}

    return {name: backends(entry) for name, entry in entries.items()}


class StandIn:
    """Make one, before the process's first backward pass."""

    def __init__(self):
        self.backend = "CUDA"
        self._default_generator, self._generators = torch.Generator(), {}
        self._module = ModuleType(NAME)
        vars(self._module).update(
            is_available=lambda: True,
            current_device=lambda: 0,
            device_count=lambda: 2 if self.backend == "CUDA" else 1,
            _is_in_bad_fork=lambda: False,
            manual_seed=self._default_generator.manual_seed,
            manual_seed_all=self._default_generator.manual_seed,
            get_rng_state=lambda device=None: self._default_generator.get_state(),
            set_rng_state=lambda state, device=None: self._default_generator.set_state(state),
            get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        )
        _setup_privateuseone_for_python_backend(NAME, self._module)
        torch.autograd.set_multithreading_enabled(False)
        self._register_kernels()
        self._patch_generator()
        Tensor.__deepcopy__ = deep_copy

    def imitate(self, backend):
        """As "CUDA" it is the second of two devices, and has memory of its own. "MPS" has not."""
        self.backend = backend
        vars(self._module).pop("mem_get_info", None)
        if backend == "CUDA":
            self._module.mem_get_info = lambda device: (2**32, 2**32)
        return torch.device(NAME, self._module.device_count() - 1)

    def refuse(self, reason):
        raise RuntimeError(f"{self.backend} would refuse this: {reason}.")

    def _register_kernels(self):
        kernels = {
            name: partial(operator(name).redispatch, CPU_KERNELS) for name in LAYOUT_OPERATORS
        }
        kernels |= {"_copy_from": copy_between, "resize_": resize, "set_.source_Storage": use_whole}
        for name, backends in kernels_in_pytorch().items():
            if "CPU" in backends or name in ("convolution", "convolution_backward"):
                is_portable = any(backend.startswith("Composite") for backend in backends)
                backends = {"CUDA", "MPS"} if is_portable else backends
                kernels.setdefault(name, partial(self._run, operator(name), backends))
        self._library = torch.library.Library("aten", "IMPL")
        for name, kernel in kernels.items():
            self._library.impl(name, kernel, "PrivateUse1")
        self._fallbacks = torch.library.Library("_", "IMPL")
        self._fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
        for name in ("linear", "conv2d", "matmul"):
            self._library.impl(name, partial(autocast, operator(name)), "AutocastPrivateUse1")

    def _patch_generator(self):
        """A backend in Python has no generators, so marked ones of the CPU stand for them."""
        usual, marked = torch.Generator, self._generators

        class MakesMarked(type(usual)):
            def __instancecheck__(cls, value):
                return isinstance(value, usual)

            def __call__(cls, device="cpu"):
                generator = usual()
                if torch.device(device).type == NAME:
                    marked[generator._cdata] = generator
                return generator

        torch.Generator = MakesMarked("Generator", (usual,), {})

    def _run(self, op, backends, *arguments, **keywords):
        devices, originals = set(), {}

        def to_cpu(value):
            if isinstance(value, torch.device):
                devices.add(torch.device(value.type, value.index or 0))
                return CPU
            if isinstance(value, Tensor) and not value.is_cpu:
                devices.add(value.device)
                twin = on_cpu(value)
                originals[id(twin)] = value, twin
                return twin
            if isinstance(value, Tensor) and value.ndim and not takes_indices(op, value, arguments):
                devices.add(CPU)
            if isinstance(value, torch.Generator) and value._cdata not in self._generators:
                self.refuse(f"{op} got a generator of the CPU")
            return value

        def to_device(value):
            if not isinstance(value, Tensor):
                return value
            if id(value) in originals:
                original = originals[id(value)][0]
                return original if original.shape == value.shape else take_memory(original, value)
            if self.backend == "MPS" and value.dtype == torch.float64:
                self.refuse(f"{op} makes float64")
            return labelled(value, next(device for device in devices if device != CPU))

        with torch._C.DisableTorchFunction():
            cpu_arguments = mapped(to_cpu, arguments)
            cpu_keywords = {name: mapped(to_cpu, value) for name, value in keywords.items()}
            self._check(op, backends, devices, arguments)
            with self._own_randomness() if is_random(op) else nullcontext():
                return mapped(to_device, op(*cpu_arguments, **cpu_keywords))

    def _check(self, op, backends, devices, arguments):
        is_in_place = op._schema.name.endswith("_") and isinstance(arguments[0], Tensor)
        if len(devices) > 1 or (is_in_place and arguments[0].is_cpu):
            self.refuse(f"{op} mixes devices")
        if self.backend not in backends:
            self.refuse(f"{op} is not implemented")
        draws_64_bits = op is operator("random_.from") and arguments[1:3] == (-(2**63), None)
        if self.backend == "MPS" and draws_64_bits:
            self.refuse("random_ does not take the whole range of int64")

    @contextmanager
    def _own_randomness(self):
        """The device has a default generator of its own, which seeding the CPU's does not set."""
        with torch.random.fork_rng([]):
            torch.set_rng_state(self._default_generator.get_state())
            yield
            self._default_generator.set_state(torch.get_rng_state())


@cache
def is_random(op):
    return torch.Tag.nondeterministic_seeded in op.tags


def takes_indices(op, value, arguments):
    return op._schema.name in TAKE_INDICES_FROM_CPU and any(value is at for at in arguments[1])


def autocast(op, *arguments):
    def narrowed(value):
        return value.to(torch.get_autocast_dtype(NAME)) if isinstance(value, Tensor) else value

    with torch._C._ExcludeDispatchKeyGuard(AUTOCAST):
        return op(*map(narrowed, arguments))


def copy_between(source, target, non_blocking=False):
    with torch._C.DisableTorchFunction():
        on_cpu(target).copy_(source if source.is_cpu else on_cpu(source))
    return target


def resize(tensor, size, memory_format=None):
    if list(tensor.shape) == list(size):
        return tensor
    return take_memory(tensor, on_cpu(tensor).clone().resize_(size, memory_format=memory_format))


def use_whole(tensor, storage):
    size = storage.nbytes() // tensor.element_size()
    return tensor.set_(storage, 0, [size], [1])


def deep_copy(tensor, memo, usual=Tensor.__deepcopy__):
    """The usual way needs an allocator, which only a backend in C++ can have."""
    if tensor.device.type != NAME:
        return usual(tensor, memo)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)
