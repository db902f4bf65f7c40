"""Turns data into tokens: texts that are equal only where the values are, in every process."""

from __future__ import annotations

import copy
import copyreg
import dataclasses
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
from typing import Any, cast

import numpy as np
from xxhash import xxh3_128_hexdigest

from colsnap.codecs.column import Column
from colsnap.engine.read.source import Source, SourceHolder
from colsnap.engine.storage import Location
from colsnap.jobs.fingerprint import bytecode, files
from colsnap.jobs.fingerprint.origins import loaded
from colsnap.jobs.fingerprint.parts import digest
from colsnap.lazy import is_instance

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
        mentions: every string and path that was met.
        tokenizer_settings: the truncation and padding that each tokenizer's last call has left.
        ways_to_settings: the attributes of those tokenizers through which code can see them.
    """

    def __init__(self) -> None:
        self.mentions: list[files.Mention] = []
        self.tokenizer_settings: list[object] = []
        self.ways_to_settings = {"backend_tokenizer"}
        # Each value is kept with its token, so that no other can take its id.
        self._known: dict[int, tuple[object, str, list[files.Mention]]] = {}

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
                self.mentions.append(value)
            return _atom(value)
        if known := self._known.get(id(value)):
            self.mentions += known[2]
            return known[1]
        if type(value) not in DATA and (token := self.code_token(value)) is not None:
            return token
        self._known[id(value)] = (value, f"cycle {len(self._known)}", [])
        first, token = len(self.mentions), self._compound(value)
        token = token if len(token) <= _SHORT else digest(token)
        self._known[id(value)] = (value, token, self.mentions[first:])
        return token

    def tokens(self, values: Iterable[Any]) -> str:
        """The token of several values in order."""
        return f"({','.join(map(self.token, values))})"

    def _items(self, items: Collection[Any]) -> str:
        items = list(items)  # a walk may load modules, which add to dicts
        kinds = set(map(type, items))
        if kinds <= _ATOMS:
            self.mentions.append(_texts(items) if str in kinds else [])
        elif len(items) > files.MANY and (texts := _texts_of_records(items)) is not None:
            self.mentions += [*files.paths_in(texts), files.dots_among([texts])]
        else:
            return f"({','.join(map(self._item, items))})"
        try:
            return repr(items)
        except ValueError:  # an integer with more digits than Python will print
            return f"({','.join(map(self._item, items))})"

    def _item(self, item: Any) -> str:
        if type(item) is not str:
            return self.token(item)
        self.mentions.append([item])
        return _atom(item)

    def _compound(self, value: Any) -> str:
        kind = type(value)
        if kind in (bytes, bytearray):
            return f"{kind.__name__} {xxh3_128_hexdigest(value)}"
        if kind in _CONTAINERS:
            return kind.__name__ + self._contents(value)
        if kind in (np.ndarray, np.memmap, memoryview):
            return self._array(np.asarray(value))
        if isinstance(value, SourceHolder):  # as `_state` would give it, less how it was opened
            make, arguments = cast(tuple[Any, ...], value.__reduce__())[:2]
            return self.tokens([make, make, arguments, None, [], {}])
        if isinstance(value, Column):  # a copy lacks what the column has worked out since
            return self._state(dataclasses.replace(value))
        if isinstance(value, Source):  # a choice of columns keeps its dataset's fingerprint
            columns = [reader.stored_names for reader in value.origins()]
            return f"dataset{value.contents, columns, value.spec, value.metadata}"
        if isinstance(value, Location):
            self.mentions.append(value)
            return f"path {value}"
        if isinstance(value, os.PathLike):
            self.mentions.append(path := os.fsdecode(value) or ".")
            if kind.__module__.startswith("pathlib") or kind is os.DirEntry:
                return f"path {path!r}"
        is_console = value is sys.stdout or value is sys.stderr
        if is_console or isinstance(value, (*LOCKS, logging.Logger)):
            return "no data"
        if isinstance(value, enum.Enum):
            return self.tokens([kind, value._name_, value._value_])
        if isinstance(value, set | frozenset):
            return self.tokens([kind, set(value), getattr(value, "__dict__", None)])
        if is_instance(value, "torch", "Tensor"):
            plain = value.detach().cpu().to_dense()  # its pickle would hold an address
            plain = plain.dequantize() if plain.is_quantized else plain.resolve_conj()
            data = plain.contiguous().reshape(-1).view(loaded("torch", "uint8")).numpy()
            return self.tokens([kind, str(value.dtype), tuple(value.shape), data])
        if is_instance(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
            return self._tokenizer(value)
        return self._state(value)

    def _tokenizer(self, tokenizer: Any) -> str:
        """A Hugging Face tokenizer, less what its calls leave in it to no effect."""
        fresh = object.__new__(type(tokenizer))
        state = vars(fresh)
        state.update(vars(tokenizer))
        state.update({name: {} for name in ("cache", "deprecation_warnings") if name in state})
        settings = [None, None]
        for name, held in vars(tokenizer).items():
            if is_instance(held, "tokenizers", "Tokenizer"):
                self.ways_to_settings.add(name)
                if any(settings := [held.truncation, held.padding]):
                    state[name] = copy.deepcopy(held)
                    state[name].no_truncation()
                    state[name].no_padding()
        self.tokenizer_settings.append(settings)
        first, token = len(self.mentions), self._state(fresh)
        # Its words may be `logs` or `data`, and the folder that it came from may hold checkpoints.
        paths = map(str, files.paths_among(self.mentions[first:]))
        self.mentions[first:] = [path for path in paths if "." in path and os.path.isfile(path)]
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
        if isinstance(value, str):
            self.mentions.append(str(value))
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
