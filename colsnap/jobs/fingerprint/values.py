"""Turns data into tokens: texts that are equal only where the values are, in every process."""

from __future__ import annotations

import copy
import copyreg
import enum
import inspect
import logging
import os
import sys
import threading
from collections.abc import Collection, Iterable
from itertools import chain
from pathlib import PosixPath
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from colsnap.engine.read.source import Source
from colsnap.engine.storage import Location
from colsnap.jobs.fingerprint import bytecode, inputs
from colsnap.jobs.fingerprint.parts import digest

LOCKS = (type(threading.Lock()), type(threading.RLock()))
_ATOMS = {type(None), bool, int, float, complex, str, type(...), type(NotImplemented)}
_CONTAINERS = {list, tuple, set, frozenset, dict, MappingProxyType}
_CONTAINERS |= {type({}.keys()), type({}.values()), type({}.items())}
DATA = {*_ATOMS, *_CONTAINERS, PosixPath}
_SHORT = 80
_RECORD_SIZE = 64


class Opaque(Exception):
    """Something cannot be fingerprinted. The message says what, and shows no value."""


class Values:
    """Walks data. It takes code as it stands, without what that reaches.

    Attributes:
        paths: every path that was met, in the form that it had.
        leftovers: the truncation and padding that each tokenizer's last call has left in it.
    """

    def __init__(self) -> None:
        self.paths: list[str | Location] = []
        self.leftovers: list[Any] = []
        # Each value is kept with its token, so that no other can take its id.
        self._known: dict[int, tuple[Any, str, list[str | Location]]] = {}

    def code_token(self, value: Any) -> str | None:
        """The token of a function, class or module. None for data."""
        if isinstance(value, FunctionType):
            return f"{value.__qualname__} {bytecode.scan(value.__code__).digest}"
        if inspect.isroutine(value) or isinstance(value, type | ModuleType):
            return str(getattr(value, "__name__", ""))
        if hasattr(type(value), "__colsnap_key__"):
            return self.token(value.__colsnap_key__())
        return None

    def token(self, value: Any) -> str:
        """The token of any value."""
        if type(value) in _ATOMS:
            if type(value) is str:
                self.paths += inputs.paths_in(value)
            return _atom(value)
        if known := self._known.get(id(value)):
            self.paths += known[2]
            return known[1]
        if type(value) not in DATA and (token := self.code_token(value)) is not None:
            return token
        self._known[id(value)] = (value, f"cycle {len(self._known)}", [])
        first, token = len(self.paths), self._compound(value)
        token = token if len(token) <= _SHORT else digest(token)
        self._known[id(value)] = (value, token, self.paths[first:])
        return token

    def tokens(self, values: Iterable[Any]) -> str:
        """The token of several values in order."""
        return f"({','.join(map(self.token, values))})"

    def _items(self, items: Collection[Any]) -> str:
        items = list(items)  # a walk may load modules, which add to dicts
        kinds = set(map(type, items))
        if kinds <= _ATOMS:
            self.paths += inputs.paths_in_a_list(_texts(items)) if str in kinds else []
        elif len(items) > inputs.MANY and (texts := _texts_of_records(items)) is not None:
            self.paths += inputs.paths_among(texts)
        else:
            return f"({','.join(map(self._item, items))})"
        try:
            return repr(items)
        except ValueError:  # an integer with more digits than Python will print
            return f"({','.join(map(self._item, items))})"

    def _item(self, item: Any) -> str:
        is_punctuation = type(item) is str and not item.strip(inputs.PUNCTUATION)
        return _atom(item) if is_punctuation else self.token(item)

    def _compound(self, value: Any) -> str:
        kind = type(value)
        if kind in (bytes, bytearray):
            return f"{kind.__name__} {xxh3_128_hexdigest(value)}"
        if kind in _CONTAINERS:
            return kind.__name__ + self._contents(value)
        if kind in (np.ndarray, np.memmap, memoryview):
            return self._array(np.asarray(value))
        if isinstance(value, Source):  # a choice of columns keeps its dataset's fingerprint
            columns = [reader.stored_names for reader in value.origins()]
            return f"dataset{value.fingerprint, columns, value.spec, value.metadata}"
        if isinstance(value, Location):
            self.paths.append(value)
            return f"path {value}"
        if isinstance(value, os.PathLike):
            self.paths.append(path := os.fsdecode(value) or ".")
            if kind.__module__.startswith("pathlib") or kind is os.DirEntry:
                return f"path {path!r}"
        is_console = value is sys.stdout or value is sys.stderr
        if is_console or isinstance(value, (*LOCKS, logging.Logger)):
            return "no data"
        if isinstance(value, enum.Enum):
            return self.tokens([kind, value._name_, value._value_])
        if isinstance(value, set | frozenset):
            return self.tokens([kind, set(value), getattr(value, "__dict__", None)])
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            plain = value.detach().cpu().to_dense()  # its pickle would hold an address
            plain = plain.dequantize() if plain.is_quantized else plain.resolve_conj()
            data = plain.contiguous().reshape(-1).view(torch.uint8).numpy()
            return self.tokens([kind, str(value.dtype), tuple(value.shape), data])
        tokenizers = sys.modules.get("transformers.tokenization_utils_base")
        if tokenizers and isinstance(value, tokenizers.PreTrainedTokenizerBase):
            return self._tokenizer(value)
        return self._state(value)

    def _tokenizer(self, tokenizer: Any) -> str:
        """A Hugging Face tokenizer, less what its calls leave in it to no effect."""
        fresh = object.__new__(type(tokenizer))
        state = vars(fresh)
        state.update(vars(tokenizer))
        state.update({name: {} for name in ("cache", "deprecation_warnings") if name in state})
        backend: Any = state.get("_tokenizer")
        settings = [getattr(backend, name, None) for name in ("truncation", "padding")]
        self.leftovers.append(settings)
        if any(settings):
            state["_tokenizer"] = backend = copy.deepcopy(backend)
            backend.no_truncation()
            backend.no_padding()
        first, token = len(self.paths), self._state(fresh)
        # Its words may be `logs` or `data`, and the folder that it came from may hold checkpoints.
        files = (str(path) for path in self.paths[first:])
        self.paths[first:] = [file for file in files if "." in file and os.path.isfile(file)]
        return token

    def _contents(self, value: Any) -> str:
        if isinstance(value, dict | MappingProxyType):  # their order can show in the elements
            return self._items(value) + self._items(value.values())
        if isinstance(value, set | frozenset):
            plain = set(map(type, value)) <= _ATOMS
            return self._items(sorted(value, key=_atom if plain else outline))
        return self._items(value)

    def _array(self, array: Any) -> str:
        head = f"array {array.dtype} {array.shape} "
        if array.dtype.hasobject or array.dtype.kind in "UT":
            return head + self._items(array.ravel().tolist())
        return head + xxh3_128_hexdigest(np.ascontiguousarray(array).reshape(-1).view("u1").data)

    def _state(self, value: Any) -> str:
        """An instance, by what it would hand to `pickle`."""
        if isinstance(value, str) and inputs.may_be_path(value):
            self.paths.append(str(value))
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            raise Opaque(f"it holds a {type(value).__name__}, whose state is hidden") from error
        if isinstance(reduced, str) and type(value).__module__.startswith("typing"):
            return reduced
        if isinstance(reduced, str):  # a named object, such as a ufunc or a function under `cache`
            module = sys.modules.get(getattr(value, "__module__", None) or type(value).__module__)
            wrapped = getattr(value, "__wrapped__", None)
            return (
                f"{reduced!r}{self.tokens([type(value), module if wrapped is None else wrapped])}"
            )
        make, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        rest = [list(items or ()), dict(pairs or ())]
        return self.tokens([type(value), make, arguments, state, *rest])


def outline(value: Any) -> str:
    """A token that does not depend on what else has been walked, nor on what code reaches."""
    return Values().token(value)


def _texts(items: list[Any]) -> list[str]:
    return [item for item in items if type(item) is str]


def _texts_of_records(items: list[Any]) -> Collection[str] | None:
    """The strings in small nests of plain data, whose `repr` tells all. None for anything else."""
    texts: dict[str, None] = {}
    room = _RECORD_SIZE * len(items)  # also ends a cycle
    while items:
        if not set(map(type, items)) <= {*_ATOMS, list, tuple, dict}:
            return None
        texts.update(dict.fromkeys(_texts(items)))
        nests = [item for item in items if type(item) not in _ATOMS]
        nests += [nest.values() for nest in nests if type(nest) is dict]
        if (room := room - sum(map(len, nests))) < 0:
            return None
        items = list(chain.from_iterable(nests))
    return texts


def _atom(value: Any) -> str:
    if type(value) is int and value.bit_length() > 64:
        return f"int {digest(hex(value))}"
    if type(value) is str and len(value) > _SHORT:
        return f"str {digest(value)}"
    return repr(value)
