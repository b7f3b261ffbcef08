"""torch's old, unzipped file format, repacked as the zip format that its weights-only reader takes.

torch's own reader of the old format allocates whatever sizes the pickle claims, and leaves a storage uninitialised if
the file has no data for it. torch 2.16 therefore refuses the format unless it may also run the file's code. Here the
pickle's opcodes are only listed, never run, and each storage must be in the file at its full size.

The old format is five pickles: a magic number, a version, facts about the machine, the saved object, and the keys of
its storages. Each storage follows, as its number of elements and then its bytes.
"""

import collections
import pickletools
import zipfile
from typing import IO, NamedTuple

import torch

from ..errors import BadInput

_BLOCK_BYTES = 2**24


class _Opcode(NamedTuple):
    name: str
    value: object  # its argument, or for a look-up in the pickle's memo, the argument that it finds there
    position: int  # in the file


class _Storage(NamedTuple):
    elements: int
    element_bytes: int
    extra_field: int  # the position of the None that ends a reference to it, which the zip format does not have


def repack(old: IO[bytes], new: IO[bytes]) -> None:
    """Copy the file `old`, which is in the unzipped format, into the file `new` in the zip format."""
    if torch.serialization.MAGIC_NUMBER not in [opcode.value for opcode in _next_pickle(old)]:
        raise BadInput("it is a plain pickle, and not a file from torch.save: save it again with torch.save")
    _next_pickle(old)  # the version
    _next_pickle(old)  # the facts about the machine
    start = old.tell()
    references = _storage_references(_next_pickle(old))
    end = old.tell()
    keys = [opcode.value for opcode in _next_pickle(old) if isinstance(opcode.value, str)]
    if sorted(keys) != sorted(references):
        raise BadInput("it is corrupt: the storages that it holds are not those that its tensors use")

    with zipfile.ZipFile(new, "w") as archive:
        archive.writestr("dump/version", "3\n")
        archive.writestr("dump/byteorder", "little")
        for key in keys:
            with archive.open(f"dump/data/{key}", "w", force_zip64=True) as member:
                _copy_storage(old, member, references[key])
        old.seek(start)
        saved_object = bytearray(old.read(end - start))
        for position in sorted((each.extra_field for same in references.values() for each in same), reverse=True):
            del saved_object[position - start]
        archive.writestr("dump/data.pkl", saved_object)


def _next_pickle(file: IO[bytes]) -> list[_Opcode]:
    """List the opcodes of the pickle at the file's position, without those that only fill its memo."""
    opcodes: list[_Opcode] = []
    memo: dict[object, object] = {}
    for code, argument, position in pickletools.genops(file):
        if code.name.endswith("PUT"):
            memo[argument] = opcodes[-1].value
        else:
            value = memo[argument] if code.name.endswith("GET") else argument
            opcodes.append(_Opcode(code.name, value, position or 0))
    return opcodes


def _storage_references(opcodes: list[_Opcode]) -> dict[str, list[_Storage]]:
    """Find each reference to a storage, by its key. One reads ("storage", class, key, device, elements, None)."""
    references = collections.defaultdict(list)
    for index, opcode in enumerate(opcodes):
        if opcode.name != "BINPERSID":
            continue
        fields = opcodes[index - 7 : index - 1]
        match [field.value for field in fields]:
            case ["storage", str(kind), str(key), str(), int(elements), None] if fields[-1].name == "NONE":
                references[key].append(_Storage(elements, _element_bytes(kind), fields[-1].position))
            case _:
                raise BadInput("it holds a whole module, and objects are never unpickled: save its tensors alone")
    return references


def _element_bytes(storage_class: str) -> int:
    """`storage_class` is a module and a name, such as "torch FloatStorage"."""
    name = storage_class.rpartition(" ")[2]
    return 1 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype.itemsize


def _copy_storage(old: IO[bytes], new: IO[bytes], references: list[_Storage]) -> None:
    bytes_left = int.from_bytes(old.read(8), "little") * references[0].element_bytes
    if any(each.elements * each.element_bytes != bytes_left for each in references):
        raise BadInput("it is cut short or corrupt: a storage does not have the size that its tensors expect")
    while bytes_left:
        block = old.read(min(bytes_left, _BLOCK_BYTES))
        if not block:
            raise BadInput("it is cut short: a storage ends early")
        bytes_left -= new.write(block)
