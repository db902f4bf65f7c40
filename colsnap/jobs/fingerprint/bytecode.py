"""What a piece of code does and which names it reads, told from its bytecode alone.

Patterns that are recognised here only ever narrow a read. Bytecode that fits none of them, as a
later Python's may, counts as reading the whole value, which can cost a hit but is never stale.
"""

from __future__ import annotations

import dis
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, Literal, NamedTuple, TypeAlias

from xxhash import xxh3_128_hexdigest

from colsnap.jobs.fingerprint.inputs import PUNCTUATION

Ops: TypeAlias = Sequence[dis.Instruction]
Steps: TypeAlias = tuple[tuple[str, str], ...]
Role: TypeAlias = Literal["input", "target", "tally"]

_FILLER = ("EXTENDED_ARG", "NOP", "RESUME")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_CALL = ("PRECALL", "CALL", "CALL_KW", "KW_NAMES")
_NEUTRAL = ("NOT_TAKEN", "POP_TOP")
_WRITES = ("write_text", "write_bytes", "touch", "mkdir")
_WRITE_MODE = re.compile(r"[awx][bt]?")
_NOT_PATHS = ("BINARY_SUBSCR", "STORE_SUBSCR", "BUILD_CONST_KEY_MAP", "CALL_KW", "IMPORT_NAME")
_ADD_TO_ITEM = "COPY COPY BINARY_SUBSCR LOAD_CONST BINARY_OP SWAP SWAP STORE_SUBSCR"


class Read(NamedTuple):
    """One use of a name.

    Attributes:
        steps: what follows at once: `.name`, `["key"]`, `/ "part"`, or `("argument"`.
        role: a `target` only says where a file is written. A `tally` is only added to.
    """

    is_global: bool
    name: str
    steps: Steps
    role: Role


class Import(NamedTuple):
    """An import statement that binds `name` to some `attributes` of what it imports."""

    name: str
    module: str
    level: int
    wanted: tuple[str, ...]
    attributes: Steps


class Scan(NamedTuple):
    """A code object, with all the code that is nested in it.

    Attributes:
        digest: leaves out file names and line numbers.
        texts: the string constants that may name a file to read.
        targets: the variables that only ever say where a file is written.
        names: the attributes and globals that it loads, once for each time.
    """

    digest: str
    reads: list[Read]
    imports: list[Import]
    texts: list[str]
    targets: set[str]
    names: list[str]


@lru_cache(4096)
def scan(code: CodeType) -> Scan:
    """What `code` does and reads."""
    reads: list[Read] = []
    imports: list[Import] = []
    texts: list[str] = []
    names: list[str] = []
    for inner in _nested(code):
        ops = [_plain(op) for op in dis.get_instructions(inner) if op.opname not in _FILLER]
        written = _write_targets(ops)
        names += [op.argval for op in ops if op.opcode in dis.hasname]
        for at, op in enumerate(ops):
            if op.opname == "IMPORT_NAME":
                imports += _imports(ops, at)
            elif op.opname != "LOAD_CONST":
                reads += _reads(ops, at, at in written)
            elif at not in written:
                texts += _texts(ops, at)
    inputs = {read.name for read in reads if read.role != "target"}
    targets = set() if inputs & {"locals", "vars"} else {read.name for read in reads} - inputs
    digest = xxh3_128_hexdigest(_constant(code).encode())
    reads, texts = list(dict.fromkeys(reads)), list(dict.fromkeys(texts))
    return Scan(digest, reads, imports, texts, targets, names)


def _plain(op: dis.Instruction) -> dis.Instruction:
    """The instruction under the name that it had before Python 3.14."""
    if op.opname == "LOAD_SMALL_INT":
        return op._replace(opname="LOAD_CONST")
    if op.opname == "BINARY_OP" and op.argrepr == "[]":
        return op._replace(opname="BINARY_SUBSCR")
    return op


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _constant(value: Any) -> str:
    if isinstance(value, CodeType):
        names = (value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars)
        counts = (value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount)
        body = (value.co_code, value.co_exceptiontable, value.co_flags)
        return f"code{names}{counts}{body}{_constant(value.co_consts)}"
    if isinstance(value, tuple):
        return f"({','.join(map(_constant, value))})"
    if isinstance(value, frozenset):
        return f"{{{','.join(sorted(map(_constant, value)))}}}"
    return hex(value) if type(value) is int else ascii(value)


def _reads(ops: Ops, at: int, is_written: bool) -> Iterator[Read]:
    op = ops[at]
    is_global = op.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    if not is_global and not re.search(r"LOAD_(FAST|\w*DEREF)", op.opname):
        return
    if isinstance(op.argval, tuple):  # two instructions in one
        yield from (Read(False, name, (), "input") for name in op.argval)
    elif _is_tally(ops, at):
        yield Read(is_global, op.argval, (), "tally")
    else:
        role: Role = "target" if is_written else "input"
        yield Read(is_global, op.argval, tuple(_steps(ops, at)), role)


def _is_tally(ops: Ops, at: int) -> bool:
    """Whether this is `name.append(...)`, `name += 1`, `name["k"] += 1` or `name["k"] = ...`."""
    first, *rest = ops[at + 1 : at + 10]
    if first.opname in _ATTRIBUTE:
        return first.argval in ("append", "add", "extend")
    if first.opname != "LOAD_CONST" or len(rest) < 2:
        return False
    if rest[0].argrepr == "+=":
        return (
            rest[1].opname in ("STORE_GLOBAL", "STORE_DEREF") and rest[1].argval == ops[at].argval
        )
    return rest[0].opname == "STORE_SUBSCR" or " ".join(op.opname for op in rest) == _ADD_TO_ITEM


def _steps(ops: Ops, at: int) -> Iterator[tuple[str, str]]:
    if ops[at + 1].opname != "LOAD_CONST" and _is_text(ops[at - 1]):
        after = ops[at + 2] if ops[at + 1].opname in _ATTRIBUTE else ops[at + 1]
        if after.opname == "CONTAINS_OP":
            yield from [(".", ops[at + 1].argval)] if after is not ops[at + 1] else []
            yield "(", ops[at - 1].argval
            return
    is_joined = [op.argval for op in ops[max(0, at - 2) : at]] == ["path", "join"]
    while True:
        op, at = ops[at + 1], at + 1
        if op.opname in _ATTRIBUTE:
            yield ".", op.argval
        elif _is_text(op):
            after, at = ops[at + 1], at + 1
            if after.opname == "BINARY_SUBSCR":
                yield "[", op.argval
            elif after.opname == "BINARY_OP" and after.argrepr == "/":
                yield "/", op.argval
            else:
                if _is_whole_argument(ops, at):
                    yield "/" if is_joined else "(", op.argval
                return
        elif op.opname != "PUSH_NULL":
            return


def _is_text(op: dis.Instruction) -> bool:
    return op.opname == "LOAD_CONST" and isinstance(op.argval, str)


def _effect(op: dis.Instruction) -> int:
    return dis.stack_effect(op.opcode, op.arg, jump=False)


def _is_whole_argument(ops: Ops, at: int) -> bool:
    """Whether the value on top of the stack before `at` reaches a call as it is."""
    if ops[at].opname in _ATTRIBUTE:
        return False
    depth, resume = 1, 0
    for op in ops[at:]:  # of `a if c else b`, one branch tells as much as both
        if op.offset >= resume:
            depth += _effect(op)
            if op.opname == "JUMP_FORWARD":
                resume = op.argval
            elif depth <= 1 and "JUMP" not in op.opname and op.opname not in _NEUTRAL:
                return op.opname in _CALL
    return False


def _expression_before(ops: Ops, at: int) -> range:
    """The instructions that made the value on top of the stack, unless they branch."""
    depth = 0
    for start in reversed(range(at)):
        if ops[start + 1].is_jump_target:
            break
        if (depth := depth + _effect(ops[start])) >= 1:
            return range(start, at) if depth == 1 else range(0)
    return range(0)


def _write_targets(ops: Ops) -> set[int]:
    """The instructions that make `x` in `open(x, "w")`, `x.open("a")`, `x.touch()` and the like."""
    found: set[int] = set()
    for at, op in enumerate(ops):
        if op.opname in _ATTRIBUTE and op.argval in _WRITES:
            found.update(_expression_before(ops, at))
        elif _is_text(op) and _WRITE_MODE.fullmatch(op.argval):
            if ops[at - 1].opname in _ATTRIBUTE and ops[at - 1].argval == "open":
                found.update(_expression_before(ops, at - 1))
            elif path := _expression_before(ops, at):
                callee = ops[path[0] - 1]  # a library's `open` may read in these modes too
                if (callee.opname, callee.argval) == ("LOAD_GLOBAL", "open"):
                    found.update(path)
    return found


def _texts(ops: Ops, at: int) -> list[str]:
    value, after = ops[at].argval, ops[at + 1]
    callee = [op.argval for op in ops[max(0, at - 3) : at] if op.opname != "PUSH_NULL"][-2:]
    if after.opname in _NOT_PATHS:
        return []
    if callee[-1:] in (["glob"], ["rglob"]) and callee[0] not in ("glob", "gfile"):
        return []  # a pattern for some folder, which the run will show
    if value in (".", "..", "./", "../", "~"):  # far more often punctuation than a folder
        return [value] if callee[-1:] in (["Path"], ["expanduser"]) else []
    if _ends_a_bare_name(ops, at):
        return [f"*{value}"]
    values = value if isinstance(value, tuple | frozenset) else [value]
    return sorted(text for text in values if isinstance(text, str) and text.strip(PUNCTUATION))


def _ends_a_bare_name(ops: Ops, at: int) -> bool:
    """Whether this is the `.txt` of `f"{split}.txt"` or `split + ".txt"`, which name no folder."""
    value, after = ops[at].argval, ops[at + 1]
    if not isinstance(value, str) or not re.fullmatch(r"[\w.-]*\.[A-Za-z]\w{0,9}", value):
        return False
    if after.opname == "BUILD_STRING":
        earlier = ops[max(0, at - 2 * after.argval + 2) : at]
        return not any(_is_text(op) and "/" in op.argval for op in earlier)
    return after.opname == "BINARY_OP" and after.argrepr == "+"


def _imports(ops: Ops, at: int) -> Iterator[Import]:
    level, wanted = ops[at - 2].argval, ops[at - 1].argval or ()
    attributes: Steps = ()
    left = len(wanted) or 1
    for op in ops[at + 1 :]:
        if op.opname == "IMPORT_FROM":
            attributes += ((".", op.argval),)
        elif op.opname.startswith("STORE_"):
            name = op.argval[0] if isinstance(op.argval, tuple) else op.argval
            yield Import(name, ops[at].argval, level, wanted, attributes)
            attributes, left = (), left - 1
            if not left:
                return
