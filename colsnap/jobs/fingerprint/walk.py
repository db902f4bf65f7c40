"""Follows a function to all the code, constants and libraries that it reaches.

It looks at the objects in memory, since those are what will run, whatever their files say by now.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from colsnap.engine.storage import Location, StorageOptions
from colsnap.errors import UsageError
from colsnap.jobs.fingerprint import bytecode, files, origins
from colsnap.jobs.fingerprint.bytecode import Import, Read, Steps
from colsnap.jobs.fingerprint.parts import Part, digest, show
from colsnap.jobs.fingerprint.values import DATA, Opaque, Values

_MISSING = "<missing>"
_DYNAMIC = set(map(id, (globals, eval, exec, __import__, importlib.import_module, sys.modules)))
_LIBRARY_STATE = {
    "os": ("environ", "getenv"),
    "sys": ("argv", "modules"),
    "importlib": ("import_module",),
}
_ADDING = ((".", "append"), (".", "add"), (".", "extend"))
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
# What Python and its libraries note on classes and modules, partly as the program runs.
_BOOKKEEPING = re.compile(
    r"__(dict|weakref|module|doc|firstlineno|static_attributes|slotnames|builtins|cached|file|path"
    r"|loader|spec|name|package|warningregistry|signature|annotate\w*|annotations_cache"
    r"|classdictcell|pydantic_(?!fields__)\w+)__|_abc_impl|_value2member_map_"
)
_DESCRIPTORS = {
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    types.GetSetDescriptorType: ("__name__",),
    types.MemberDescriptorType: ("__name__",),
}


class Unfingerprintable(UsageError):
    """A function or a value has no fingerprint that could be trusted."""


class _Variable(NamedTuple):
    """An environment variable."""

    name: str


class Fingerprint(Values):
    """The fingerprint of all that is given to `add`.

    Args:
        home: the function in question. Its module counts by what is reached, not as a whole file.
        output: the folder being written, where colsnap's own files are left out of listings.
        options: for listing addresses in buckets.

    Attributes:
        modules: the user's modules that were reached, by name.
        globals: the values that were read from them, by module and name.
        listings: the digest, number and size of the files of each path that was met.
        late: the names of the user's modules that are imported inside a function.
        dots: if set, it gets the likes of `.` in collections, and the key leaves out their files.
    """

    def __init__(
        self, home: Any = None, output: Location | None = None, options: StorageOptions = None
    ) -> None:
        super().__init__()
        self.parts: dict[str, Part] = {}
        self.modules: dict[str, types.ModuleType] = {}
        self.globals: dict[tuple[str, str], Any] = {}
        self.listings: dict[str | Location, tuple[str, int, int]] = {}
        self.late: set[str] = set()
        self.dots: list[str] | None = None
        while isinstance(home, functools.partial):
            home = home.func
        self._home = getattr(home, "__module__", None)
        self._output, self.options = output, options
        self._labels: dict[Any, tuple[str, Any]] = {}
        self._trail: list[str] = []
        self._names_used: set[str] = set()
        self._with_files = False

    @property
    def key(self) -> str:
        """32 hex digits that stand for all the parts."""
        return digest(repr(sorted((name, part.token) for name, part in self.parts.items())))

    @property
    def paths(self) -> list[str]:
        """The paths, patterns and addresses whose files are covered."""
        paths = (str(path).removeprefix("file://") for path in [*self.listings, *(self.dots or ())])
        return list(map(os.path.expanduser, paths))

    def uses(self, library: str) -> bool:
        """Whether the code reaches a library, or a build of it such as `tensorflow_cpu`."""
        return any(f"{name}_".startswith(f"library {library}_") for name in self.parts)

    def add(self, name: str, value: object, *, with_files: bool = False) -> None:
        """Cover a value, and if `with_files`, as for an argument, the files that it names."""
        self._with_files = with_files
        try:
            self._variable(name, name, value)
        except Exception as error:  # looking at an object can run its code
            why = "it is nested too deeply" if isinstance(error, RecursionError) else error
            route = f" (through {', '.join(self._trail[1:-1][:6])})" if self._trail[2:] else ""
            raise Unfingerprintable(
                f"cannot fingerprint {self._trail[-1]}{route}: {why}"
            ) from error
        if self.tokenizer_settings and self._names_used & self.ways_to_settings:
            self.parts["truncation and padding"] = Part(digest(repr(self.tokenizer_settings)), "")

    def add_files(self, label: str, paths: Iterable[str | Location]) -> list[str | Location]:
        """Cover the files of paths, patterns and addresses. Returns those that have none."""
        found, empty = {}, []
        for path in paths:
            if path not in self.listings:
                listed = files.listing(path, self._output, self.options)
                size = sum([size for _, size, _ in listed if size > 0])
                self.listings[path] = (digest(repr(listed)), len(listed), size)
            if self.listings[path][1]:
                found[str(path)] = self.listings[path]
            else:
                empty.append(path)
        if found:
            _, counts, sizes = zip(*found.values(), strict=True)
            shown = f"{sum(counts):,} of {sum(sizes):,} bytes"
            self.parts[f"files of {label}"] = Part(digest(repr(found)), shown)
        return empty

    def _part(
        self,
        identity: object,
        name: str,
        value: object,
        fill: Callable[[], Part],
        with_files: bool = False,
    ) -> str:
        """Make the part that `fill` returns, once. Whatever uses it refers to it by its label."""
        if identity in self._labels:
            return self._labels[identity][0]
        label = name if name not in self.parts else f"{name} ({len(self._labels)})"
        self._labels[identity], self.parts[label] = (label, value), Part("", "")
        self._trail.append(label)
        outer, self.mentions = self.mentions, []
        self.parts[label] = fill()
        if with_files or self._with_files:
            paths, dots = [*files.paths_among(self.mentions)], files.dots_among(self.mentions)
            (paths if self.dots is None else self.dots).extend(dots)
            self.add_files(label, paths)
        self.mentions = outer
        self._trail.pop()
        return label

    def _variable(
        self, identity: object, name: str, value: object, with_files: bool = False
    ) -> str:
        def fill() -> Part:
            return Part(self.token(value), show(name, value))

        return self._part(("variable", identity), name, value, fill, with_files)

    def code_token(self, value: Any) -> str | None:
        kind = type(value)
        if id(value) in _DYNAMIC:
            name = getattr(value, "__name__", "sys.modules")
            raise Opaque(f"with {name}, what it reaches is only known as it runs")
        if value is os.environ or value is os.getenv:
            raise Opaque("it reads the environment other than as os.getenv('NAME') does")
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if isinstance(value, type):
            return self._class(value)
        if name := callable(value) and self._library_name(value):
            return name
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.BuiltinFunctionType and isinstance(value.__self__, types.ModuleType):
            self._meet(vars(value.__self__))
            return f"{value.__self__.__name__}.{value.__name__}"
        if kind is functools.partial:
            return self._partial(value)
        if kind in _DESCRIPTORS:
            return kind.__name__ + self.tokens(getattr(value, name) for name in _DESCRIPTORS[kind])
        if hasattr(kind, "__colsnap_key__"):
            return f"key {kind.__qualname__} {self.token(value.__colsnap_key__())}"
        return None

    def _meet(self, namespace: Mapping[str, Any]) -> bool:
        """Cover a module's version or file. Returns whether it is a library's."""
        if library := origins.library_of(namespace):
            self._library(library)
            return True
        name, file = namespace.get("__name__", ""), namespace.get("__file__")
        if name not in self.modules and name in sys.modules and not name.endswith("main__"):
            self.modules[name] = sys.modules[name]
            if file and name != self._home:
                self.parts[f"source of {name}"] = Part(origins.source_digest(file), "")
        return False

    def _library(self, library: origins.Library) -> None:
        self.parts[f"library {library.name}"] = Part(library.version, library.version)

    def _prefix(self, module: Any) -> str:
        """Nothing for the home module, whose name depends on how the program was started."""
        return "" if module in (self._home, "__main__", "__mp_main__", None) else f"{module}."

    def _library_name(self, value: Any) -> str | None:
        """The name of what a library defines at its top level, or in one of its classes."""
        if type(value) is types.FunctionType and not origins.library_of(value.__globals__):
            return None
        owner = getattr(value, "__self__", None)  # `random.shuffle` is a hidden object's method
        place = getattr(value, "__module__", None) or type(owner).__module__
        module = sys.modules.get(place) if isinstance(place, str) else None
        for name in (getattr(value, "__qualname__", None), getattr(value, "__name__", None)):
            if module and isinstance(name, str):
                found: Any = module
                for attribute in name.split("."):
                    found = getattr(found, "__dict__", {}).get(attribute)
                if found is value and self._meet(vars(module)):
                    return f"{place}.{name}"
        return None

    def _members(self, namespace: Mapping[str, Any]) -> str:
        namespace = dict(namespace)  # another thread may be importing it
        kept = sorted(name for name in namespace if not _BOOKKEEPING.fullmatch(name))
        if not namespace.get("__annotations__", True):  # made empty when first asked for
            kept.remove("__annotations__")
        return f"{kept}{self.tokens(namespace[name] for name in kept)}"

    def _module(self, module: types.ModuleType) -> str:
        name, namespace = module.__name__, vars(module).copy()
        if self._meet(namespace):
            return f"module {name}"
        self.globals.update(
            {(name, key): value for key, value in namespace.items() if not key.startswith("__")}
        )
        return self._part(
            id(module), f"module {name}", module, lambda: Part(digest(self._members(namespace)), "")
        )

    def _class(self, kind: type) -> str:
        module = sys.modules.get(kind.__module__)
        if module:
            self._meet(vars(module))
        if kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE:  # written in C
            return f"{kind.__module__}.{kind.__qualname__}"

        def fill() -> Part:
            ancestry = self.tokens([type(kind), *kind.__bases__])
            return Part(digest(ancestry + self._members(vars(kind))), "")

        name = f"class {self._prefix(kind.__module__)}{kind.__qualname__}"
        return self._library_name(kind) or self._part(id(kind), name, kind, fill)

    def _partial(self, value: functools.partial[Any]) -> str:
        token = self.token(value.func)
        is_plain = type(value.func) is types.FunctionType
        names = (
            value.func.__code__.co_varnames[: value.func.__code__.co_argcount] if is_plain else ()
        )
        given = {names[at] if at < len(names) else at: arg for at, arg in enumerate(value.args)}
        labels = [
            self._variable((id(value), name), f"argument {name} of {token}", arg, with_files=True)
            for name, arg in (*given.items(), *value.keywords.items())
        ]
        self._labels[id(value)] = (token, value)
        return f"partial({token},{len(value.args)},{labels})"

    def _function(self, function: Any) -> str:
        code, namespace = function.__code__, function.__globals__
        name = self._prefix(namespace.get("__name__")) + code.co_qualname
        return self._part(id(function), f"function {name}", function, lambda: self._body(function))

    def _body(self, function: Any) -> Part:
        code, namespace = function.__code__, function.__globals__
        is_library = self._meet(namespace)
        if is_library and hasattr(function, "dispatch") and hasattr(function, "registry"):
            return Part(self.token(function.registry), "")  # `singledispatch`, less its cache
        scan, title = bytecode.scan(code), code.co_qualname
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
        used = [scan.digest, self._members(vars(function))]
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            label = f"default {name} of {title}"
            used.append(self._variable((id(function), name), label, value))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        reads = [] if is_library else scan.reads
        unread = [name for name in cells if all(read.name != name for read in reads)]
        for read in [*reads, *(Read(False, name, ()) for name in unread)]:
            if read.is_global:
                used.append(self._global(namespace, read))
            elif cell := cells.get(read.name):
                value = cell.cell_contents if cell != types.CellType() else _MISSING
                used.append(self._read(id(cell), f"captured {read.name}", value, read))
        if not is_library:
            used += [self._import(namespace, found, reads) for found in scan.imports]
            if "expandvars" in scan.names:
                raise Opaque("with expandvars, the variables that it reads are not written out")
            self._names_used |= scan.names
        return Part(digest(repr(used)), "")

    def _global(self, namespace: dict[str, Any], read: Read) -> str:
        module, name = namespace.get("__name__", ""), read.name
        if name in ("__file__", "__name__"):  # the file as a whole holds the training loop too
            return name
        if name not in namespace:
            return self.token(vars(builtins).get(name, _MISSING))
        if not _only_adds(namespace[name], read):
            self.globals[module, name] = namespace[name]
        label = f"global {self._prefix(module)}{name}"
        return self._read(id(namespace), label, namespace[name], read)

    def _read(self, scope: Any, label: str, value: Any, read: Read) -> str:
        """Cover as little of `value` as the code can be seen to use."""
        if _only_adds(value, read):
            return "tally"
        steps = read.steps
        while steps and (found := self._step(value, steps)):
            value, taken = found
            label += "".join(
                f".{s}" if how == "." else f"[{show(s, s)}]" for how, s in steps[:taken]
            )
            if isinstance(value, _Variable):
                label, value = f"environment variable {value.name}", os.environ.get(value.name)
            scope, steps = (scope, steps[:taken]), steps[taken:]
        if type(value) not in DATA and (token := self.code_token(value)) is not None:
            return token
        return self._variable((scope, label), label, value)

    def _step(self, value: Any, steps: Steps) -> tuple[Any, int] | None:
        """Where the first steps lead and how many they are, if that is all that they depend on."""
        how, name = steps[0]
        if value is os.environ or value is os.getenv:
            if how == "=":  # a write reads nothing
                return None, 1
            taken = 2 if how == "." and name in ("get", "setdefault") and steps[1:] else 1
            how, name = steps[taken - 1]
            return (_Variable(name), taken) if how in "[(" else None
        if how == "[" and type(value) is dict and name in value:
            return value[name], 1
        if how != "." or isinstance(value, type):
            return None
        if isinstance(value, types.ModuleType):
            if self._meet(vars(value)) and name not in _LIBRARY_STATE.get(value.__name__, ()):
                return None
            found = self.globals[value.__name__, name] = getattr(value, name, _MISSING)
            return found, 1
        kind: Any = type(value)
        is_plain = kind.__getattribute__ is object.__getattribute__ or kind is types.SimpleNamespace
        if is_plain and name in getattr(value, "__dict__", ()) and not hasattr(kind, name):
            return None if hasattr(kind, "__colsnap_key__") else (vars(value)[name], 1)
        return None

    def _import(self, namespace: dict[str, Any], found: Import, reads: list[Read]) -> str:
        """Cover an import inside a function. A library is not loaded for that; the user's is."""
        top = found.module.partition(".")[0]
        is_plain = not found.level and top not in _LIBRARY_STATE
        if is_plain and (library := origins.library_named(top)):
            self._library(library)
            return library.name
        try:
            module = __import__(found.module, namespace, None, found.wanted, found.level)
        except ImportError:
            return _MISSING
        self.late.add(module.__name__.partition(".")[0])
        self._meet(vars(module))
        label, tokens = f"global {module.__name__}", []
        for read in reads:
            if read.name == found.name:
                read = read._replace(steps=found.attributes + read.steps)
                tokens.append(self._read(id(module), label, module, read))
        return repr(tokens)


def _only_adds(value: object, read: Read) -> bool:
    """Whether a read is one such as `calls.append`, which cannot see what a list holds."""
    return type(value) in (list, set) and bool(read.steps) and read.steps[0] in _ADDING
