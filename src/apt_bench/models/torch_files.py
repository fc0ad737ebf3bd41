"""Files of `torch.save`, read with nothing but PyTorch's restricted unpickler.

That takes only the zip format. A file in the format from before PyTorch 1.6, as many published weights are,
is first repacked in memory. Repacking lists a pickle's opcodes and runs none of them.
"""

import io
import pickletools
import zipfile
from collections import deque
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, BinaryIO

import torch
from torch.serialization import MAGIC_NUMBER, StorageType

_ZIP_START = b"PK\x03\x04"


def load_plain(file: Path | BinaryIO) -> Any:
    """Tensors and plain data, on the CPU. Raises `UnpicklingError` for a file that holds anything else."""
    if isinstance(file, Path):
        with file.open("rb") as stream:
            return load_plain(stream)
    is_zip = file.read(len(_ZIP_START)) == _ZIP_START
    file.seek(0)
    try:
        archive = file if is_zip else _repacked(file.read())
    except (ValueError, LookupError) as error:
        raise UnpicklingError(f"The file is damaged, or not from torch.save ({error})") from None
    return torch.load(archive, map_location="cpu", weights_only=True)


def _repacked(content: bytes) -> BinaryIO:
    """The old format is three pickles of header, the object, its storages' keys, and then each storage."""
    stream, archive = io.BytesIO(content), io.BytesIO()
    if MAGIC_NUMBER not in _arguments(stream):
        raise ValueError("no magic number")
    for _ in ("version", "system"):
        _arguments(stream)
    pickled, storages = _object(stream, content)
    keys = [key for key in _arguments(stream) if isinstance(key, str)]
    with zipfile.ZipFile(archive, "w") as records:
        for name, record in {"data.pkl": pickled, "version": b"3", "byteorder": b"little"}.items():
            records.writestr(f"archive/{name}", record)
        for key in keys:
            count, width = storages.pop(key)
            stored = int.from_bytes(stream.read(8), "little")
            if stored != count or count * width > len(content) - stream.tell():
                raise ValueError("a storage is cut short")
            records.writestr(f"archive/data/{key}", stream.read(count * width))
    archive.seek(0)
    return archive


def _arguments(stream: BinaryIO) -> list[object]:
    """Of the next pickle's opcodes."""
    return [argument for _, argument, _ in pickletools.genops(stream)]


def _object(stream: BinaryIO, content: bytes) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """The next pickle in the zip format's terms, and each storage's count of elements and their width.

    The one difference is that the old format ends each reference to a storage in a sixth item, None.
    """
    pieces, start, last_none = [], stream.tell(), 0
    storages: dict[str, tuple[int, int]] = {}
    memo: dict[object, object] = {}
    recent: deque[object] = deque(maxlen=7)
    for opcode, argument, _ in pickletools.genops(stream):
        if opcode.name.endswith("PUT"):
            memo[argument] = recent[-1]
            continue
        if opcode.name == "NONE":
            last_none = stream.tell() - 1
        elif opcode.name == "BINPERSID":
            match list(recent):
                case ["storage", str(kind), str(key), _, int(count), "NONE", "TUPLE"] if last_none >= start:
                    name = kind.rpartition(" ")[2]
                    width = 1 if name == "UntypedStorage" else StorageType(name).dtype.itemsize
                    storages.setdefault(key, (count, width))
                    pieces.append(content[start:last_none])
                    start = last_none + 1
        if opcode.name.endswith("GET"):
            argument = memo[argument]
        recent.append(opcode.name if argument is None else argument)
    return b"".join([*pieces, content[start : stream.tell()]]), storages
