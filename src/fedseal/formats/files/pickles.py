"""Reading a pickle as data. Nothing that it names is imported, called or made."""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

_MAX_STEPS = 3_000_000
_MAX_KEY_LENGTH = 200
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("BYTEARRAY8", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
}
_MODULE_STATE = ("_parameters", "_buffers", "_modules")


@dataclass(frozen=True)
class Global:
    """The name of a class or a function."""

    module: str
    name: str


class Instance(dict[Any, Any]):
    """Stands for any object. It maps the names of its attributes and items to their values.

    A module's parameters, buffers and children come first, as if they were attributes, so paths
    through it are the names in its state_dict().
    """

    __slots__ = ("arguments", "maker", "state")

    def __init__(self, maker: Any, arguments: Any) -> None:
        self.maker, self.arguments = maker, arguments
        self.state: Any = None

    @property
    def is_module(self) -> bool:
        return isinstance(self.state, dict) and "training" in self.state


def read_pickle(
    file: IO[bytes], call: Callable[[Global, Any], Any], persistent: Callable[[Any], Any]
) -> Any:
    """Returns plain containers, numbers, text, and an `Instance` for each other object.

    `call` is shown each name that the pickle would call, with the arguments. Unless it returns
    None, that stands for the result. `persistent` gives what a persistent id stands for.

    Raises:
        Exception: Of many kinds, if the pickle is damaged or too long.
    """
    machine = _Machine(call, persistent)
    for opcode, argument, _ in pickletools.genops(file):
        machine.step(opcode.name, argument)
    return machine.stack.pop()


class _Machine:
    """Python's own unpickler hashes and allocates whatever a file says, so it is not used."""

    def __init__(
        self, call: Callable[[Global, Any], Any], persistent: Callable[[Any], Any]
    ) -> None:
        self._call, self._persistent, self._steps = call, persistent, 0
        self.stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def step(self, code: str, argument: Any) -> None:
        self._count(1)
        stack = self.stack
        if code in _LITERALS:
            stack.append(argument)
        elif code in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif code in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif code == "MARK":
            self._marks.append(len(stack))
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code in ("TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "FROZENSET"):
            stack.append(tuple(self._take(int(code[-1]) if code[-1].isdigit() else None)))
        elif code in ("EMPTY_LIST", "EMPTY_SET", "LIST"):
            stack.append(self._take() if code == "LIST" else [])
        elif code in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self._take(1 if code == "APPEND" else None)
            self._append(stack[-1], items)
        elif code in ("EMPTY_DICT", "DICT", "SETITEM", "SETITEMS"):
            items = self._take({"EMPTY_DICT": 0, "SETITEM": 2}.get(code))
            if code.endswith("DICT"):
                stack.append({})
            self._set(stack[-1], list(zip(items[::2], items[1::2])))
        else:
            self._step_on_objects(code, argument)

    def _step_on_objects(self, code: str, argument: Any) -> None:
        stack = self.stack
        if code in ("GLOBAL", "STACK_GLOBAL"):
            module, name = argument.split(" ", 1) if code == "GLOBAL" else self._take(2)
            if not (isinstance(module, str) and isinstance(name, str)):
                raise ValueError("a class has no name")
            stack.append(Global(module, name))
        elif code in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            maker, arguments, *_ = self._take(3 if code == "NEWOBJ_EX" else 2)
            made = self._call(maker, arguments) if isinstance(maker, Global) else None
            stack.append(self._instance(maker, arguments) if made is None else made)
        elif code == "BUILD":
            state = stack.pop()
            self._build(stack[-1], state)
        elif code == "BINPERSID":
            stack.append(self._persistent(stack.pop()))
        elif code in ("POP", "POP_MARK"):
            self._take(1 if code == "POP" else None)
        elif code not in ("PROTO", "FRAME", "STOP"):
            raise ValueError(f"its pickle has the instruction {code}")

    def _instance(self, maker: Any, arguments: Any) -> Instance:
        """A named tuple or a mapping may be given its content as arguments."""
        made = Instance(maker, arguments)
        if isinstance(arguments, tuple):
            self._set(made, [(f"arg{n}", value) for n, value in enumerate(arguments)])
        return made

    def _build(self, target: Any, state: Any) -> None:
        if not isinstance(target, Instance):
            return
        target.state = state
        if not isinstance(state, dict):
            self._set(target, [("state", state)])
            return
        for own in (state.get(name) for name in _MODULE_STATE):
            self._set(target, list(own.items()) if isinstance(own, dict) else [])
        self._set(target, [item for item in state.items() if item[0] not in _MODULE_STATE])

    def _append(self, target: Any, items: list[Any]) -> None:
        if isinstance(target, Instance):
            target.update(enumerate(items, len(target)))
        else:
            target.extend(items)

    def _set(self, target: Any, items: list[tuple[Any, Any]]) -> None:
        """Other keys than short texts and small numbers give way to their place."""
        self._count(len(items))
        for key, value in items:
            is_short_text = isinstance(key, str) and len(key) <= _MAX_KEY_LENGTH
            is_plain = is_short_text or (isinstance(key, int) and abs(key) < 1 << 32)
            dict.__setitem__(target, key if is_plain else f"item{len(target)}", value)

    def _take(self, count: int | None = None) -> list[Any]:
        """Takes so many values off the stack, or those since the last mark."""
        start = self._marks.pop() if count is None else len(self.stack) - count
        taken, self.stack[start:] = self.stack[start:], []
        return taken

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise ValueError(f"its pickle takes over {_MAX_STEPS:,} steps")
