"""Checked access to the pickled modules, tensors and numbers of a snapshot.

No declared size is trusted, and an error names the field that is wrong.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from apt_bench.generators.stylegan.unpickler import Call, Cursor, FormatError, Global, parse_pickle

_MEMBER_TABLES = ("_parameters", "_buffers", "_modules")
_STORAGE_TYPES = {"FloatStorage": "<f4", "HalfStorage": "<f2", "DoubleStorage": "<f8", "LongStorage": "<i8"}
_NUMPY_TYPES = ("b1", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8")
_STORAGE_HEADER_PICKLES = 5
_MAX_HEADER_OPCODES = 100
_MAX_DIMENSIONS = 4
_MAX_NUMBERS = 64


@dataclass
class _Allowance:
    """How many tensor elements may still be copied: a file can refer to one storage any number of times."""

    elements: int


class Record:
    """One module or dict. A `name` is a field, or a dotted path to the field of a descendant."""

    def __init__(self, fields: dict[str, object], path: str, allowance: _Allowance) -> None:
        self.fields = fields
        self._path = path
        self._allowance = allowance

    @classmethod
    def parse(cls, content: bytes | bytearray) -> Record:
        """The top-level dict of a snapshot."""
        fields = _fields(parse_pickle(Cursor(memoryview(content))))
        if fields is None:
            raise FormatError("it is a pickle of something other than a dict of networks")
        return cls(fields, "", _Allowance(len(content) // 2))  # The smallest element has two bytes.

    def invalid(self, name: str, problem: str) -> FormatError:
        """The error to raise about a field."""
        return FormatError(f"{self._path}{name} {problem}")

    def get(self, name: str) -> object:
        """The undecoded value, or None where the last part of the name is absent."""
        first, dot, rest = name.partition(".")
        if dot:
            return self.child(first).get(rest)
        for table in _MEMBER_TABLES:
            members = _items(self.fields.get(table))
            if members and name in members:
                return members[name]
        return self.fields.get(name)

    def has(self, name: str) -> bool:
        """Whether the field is present and not None."""
        return self.get(name) is not None

    def child(self, name: str) -> Record:
        """A submodule or a nested dict."""
        fields = _fields(self._required(name))
        if fields is None:
            raise self.invalid(name, "is not a module")
        return Record(fields, f"{self._path}{name}.", self._allowance)

    def child_names(self) -> list[str]:
        """The names of the submodules, in order."""
        names = list(_items(self.fields.get("_modules")) or {})
        if not all(name.isprintable() for name in names):
            raise self.invalid("_modules", "has an unprintable name")
        return names

    def text(self, name: str) -> str:
        """A string."""
        value = self._required(name)
        if not isinstance(value, str):
            raise self.invalid(name, "is not a string")
        return value

    def numbers(self, name: str, count: int) -> list[float]:
        """`count` finite numbers. A single number stands for all of them."""
        numbers = self._decode(name, plain_numbers)
        if len(numbers) not in (1, count):
            raise self.invalid(name, f"has {len(numbers)} values instead of {count}")
        return numbers * (count // len(numbers))

    def positive(self, name: str) -> float:
        """A finite number above 0."""
        (number,) = self.numbers(name, 1)
        if number <= 0:
            raise self.invalid(name, "is not positive")
        return number

    def integer(self, name: str, lowest: int, highest: int) -> int:
        """A whole number within inclusive bounds."""
        (number,) = self.numbers(name, 1)
        if not (number.is_integer() and lowest <= number <= highest):
            raise self.invalid(name, f"is {number:g}, not a whole number from {lowest} to {highest}")
        return int(number)

    def flag(self, name: str) -> bool:
        """A truth value."""
        return bool(self.integer(name, 0, 1))

    def shape(self, name: str) -> tuple[int, ...]:
        """A tensor's shape, without copying the tensor."""
        return tuple(self._decode(name, tensor_view).shape)

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """A finite fp32 copy of a tensor that must have the given shape, in which None is any size."""
        view = self._decode(name, tensor_view)
        if view.ndim != len(shape) or any(
            wanted not in (None, size) for wanted, size in zip(shape, view.shape, strict=True)
        ):
            wanted_shape = ", ".join("any" if size is None else str(size) for size in shape)
            raise self.invalid(name, f"has shape {list(view.shape)} instead of [{wanted_shape}]")
        self._allowance.elements -= view.size
        if self._allowance.elements < 0:
            raise self.invalid(name, "brings the weights to more than the file can hold")
        with np.errstate(all="ignore"):  # Whatever the cast would warn about is refused just below.
            elements = np.array(view, dtype=np.float32, order="C")
        if not np.isfinite(elements).all():
            raise self.invalid(name, "holds values that are not finite")
        return torch.from_numpy(elements)

    def _required(self, name: str) -> object:
        value = self.get(name)
        if value is None:
            raise self.invalid(name, "is missing")
        return value

    def _decode[Decoded](self, name: str, decoder: Callable[[object], Decoded]) -> Decoded:
        value = self._required(name)
        try:
            return decoder(value)
        except FormatError as error:
            raise self.invalid(name, str(error)) from None


def _items(value: object) -> dict[str, object] | None:
    if isinstance(value, Call):
        return value.items
    return value if isinstance(value, dict) else None


def _fields(value: object) -> dict[str, object] | None:
    """The attributes of an object or the items of a dict. Class names are ignored: structure decides."""
    match value:
        case Call(name="_reconstruct_persistent_obj", arguments=(description,)):
            return _items((_items(description) or {}).get("state"))
        case Call(state=state) if _items(state):
            return _items(state)
    return _items(value)


def tensor_view(value: object) -> NDArray[Any]:
    """The elements of a pickled tensor or parameter, as a read-only view of the file's bytes."""
    match value:
        case Call(name="_rebuild_parameter" | "_rebuild_parameter_with_state", arguments=(tensor, *_)):
            value = tensor
    match value:
        case Call(
            name="_rebuild_tensor_v2",
            arguments=(Call(name="_load_from_bytes", arguments=(memoryview() as blob,)), int(offset), *rest),
        ) if len(rest) >= 2:
            return _strided(_storage(blob), offset, _sizes(rest[0]), _sizes(rest[1]))
    raise FormatError("is not a tensor")


def plain_numbers(value: object) -> list[float]:
    """A number or a short sequence of numbers, from Python or NumPy, as a flat list."""
    match value:
        case list() | tuple() if len(value) <= _MAX_NUMBERS:
            return [_plain_number(entry) for entry in value]
        case Call(state=(_, _, dtype, _, memoryview() as content)):
            return _numpy_numbers(dtype, content)
        case Call(name="_frombuffer", arguments=(memoryview() as content, dtype, *_)):  # protocol 5
            return _numpy_numbers(dtype, content)
    return [_plain_number(value)]


def _plain_number(value: object) -> float:
    match value:
        case int() | float() if abs(value) < 2**63:
            return float(value)
        case Call(arguments=(dtype, memoryview() as content)):
            if len(numbers := _numpy_numbers(dtype, content)) == 1:
                return numbers[0]
    raise FormatError("is not a finite number")


def _numpy_numbers(dtype: object, content: memoryview) -> list[float]:
    match dtype:
        case Call(name="dtype", arguments=(str(code), *_), state=(_, "<" | "|", *_)) if code in _NUMPY_TYPES:
            element = np.dtype("<" + code)
            count, excess = divmod(len(content), element.itemsize)
            if count <= _MAX_NUMBERS and not excess:
                numbers = [float(number) for number in np.frombuffer(content, element)]
                if all(abs(number) < 2**63 for number in numbers):
                    return numbers
    raise FormatError("is not a short array of finite numbers")


def _storage(blob: memoryview) -> NDArray[Any]:
    """A storage is pickled data of its own, so it goes through the same inert parser."""
    cursor = Cursor(blob)
    try:
        header = [parse_pickle(cursor, _MAX_HEADER_OPCODES) for _ in range(_STORAGE_HEADER_PICKLES)]
        count = cursor.integer("<Q")
        match header[3]:
            case ("storage", Global(name=name), *_) if name in _STORAGE_TYPES:
                element = np.dtype(_STORAGE_TYPES[name])
                return np.frombuffer(cursor.take(count * element.itemsize), element)
    except FormatError as error:
        raise FormatError(f"has a damaged storage ({error})") from None
    raise FormatError("has a storage of an unknown type")


def _sizes(value: object) -> tuple[int, ...]:
    match value:
        case Call(name="Size", arguments=(sizes,)):
            value = sizes
    if (
        isinstance(value, tuple)
        and len(value) <= _MAX_DIMENSIONS
        and all(type(size) is int and 0 <= size < 2**40 for size in value)
    ):
        return value
    raise FormatError("has an invalid shape or stride")


def _strided(
    storage: NDArray[Any], offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> NDArray[Any]:
    if len(shape) != len(strides) or 0 in shape:
        raise FormatError("has an invalid shape or stride")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    # Counting the elements too stops a stride of 0 from spreading one value over terabytes.
    if offset < 0 or last >= len(storage) or math.prod(shape) > len(storage):
        raise FormatError("is larger than its storage")
    byte_strides = [stride * storage.itemsize for stride in strides]
    return np.lib.stride_tricks.as_strided(storage[offset:], shape, byte_strides, writeable=False)
