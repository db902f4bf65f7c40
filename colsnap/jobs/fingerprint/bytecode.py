"""What a piece of code does and which names it reads, told from its bytecode alone.

A read is followed through attributes and constant keys, so that `config.size` does not count all
of `config`. Anything else counts as reading the whole value, which can cost a hit but is not stale.
"""

from __future__ import annotations

import dis
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple, TypeAlias

from xxhash import xxh3_128_hexdigest

Ops: TypeAlias = Sequence[dis.Instruction]
Steps: TypeAlias = tuple[tuple[str, str], ...]

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_CALL = ("PRECALL", "CALL", "CALL_KW", "KW_NAMES")


class Read(NamedTuple):
    """One use of a name, and the `steps` that follow at once: `.name`, `["key"]` or `("text"`.

    `"key" in environ` has the step of `environ["key"]`, and an assignment to that the step `=`.
    """

    is_global: bool
    name: str
    steps: Steps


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
        names: the attributes and globals that it uses.
    """

    digest: str
    reads: list[Read]
    imports: list[Import]
    names: set[str]


@lru_cache(4096)
def scan(code: CodeType) -> Scan:
    """What `code` does and reads."""
    reads: list[Read] = []
    imports: list[Import] = []
    for inner in _nested(code):
        instructions = dis.get_instructions(inner)
        ops = [op for op in instructions if op.opname not in ("EXTENDED_ARG", "NOP", "RESUME")]
        for at, op in enumerate(ops):
            is_global = op.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
            if op.opname == "IMPORT_NAME":
                imports += _imports(ops, at)
            elif is_global or re.search(r"LOAD_(FAST|\w*DEREF)", op.opname):
                if isinstance(op.argval, tuple):  # two instructions in one
                    reads += [Read(False, name, ()) for name in op.argval]
                else:
                    reads.append(Read(is_global, op.argval, tuple(_steps(ops, at + 1))))
    names = {name for inner in _nested(code) for name in inner.co_names}
    digest = xxh3_128_hexdigest(_constant(code).encode())
    return Scan(digest, list(dict.fromkeys(reads)), imports, names)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _constant(value: object) -> str:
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


def _steps(ops: Ops, at: int) -> Iterator[tuple[str, str]]:
    before, name = ops[at - 2], ops[at - 1]
    while True:
        is_environ = ops[at - 1].argval == "environ"
        op, at = ops[at], at + 1
        if op.opname in _ATTRIBUTE:
            yield ".", op.argval
        elif is_environ and op.opname == "CONTAINS_OP":
            # After a jump, as in `("A" if c else "B") in`, the constant is only one of the keys.
            is_straight = name.offset == before.offset + 2 and not name.is_jump_target
            if is_straight and before.opname == "LOAD_CONST" and isinstance(before.argval, str):
                yield "[", before.argval
            return
        elif op.opname == "LOAD_CONST" and isinstance(op.argval, str):
            if is_environ and ops[at].opname == "STORE_SUBSCR":
                yield "=", op.argval
                return
            if ops[at].opname != "BINARY_SUBSCR" and ops[at].argrepr != "[]":  # 3.14
                yield from [("(", op.argval)] if _reaches_a_call(ops, at) else []
                return
            yield "[", op.argval
            at += 1
        elif op.opname != "PUSH_NULL":
            return


def _reaches_a_call(ops: Ops, at: int) -> bool:
    """Whether the value on top of the stack before `at` becomes an argument as it is."""
    if ops[at].opname in _ATTRIBUTE:
        return False
    depth, resume = 1, 0
    for op in ops[at:]:  # of `a if c else b`, one branch tells as much as both
        if op.offset >= resume:
            depth += dis.stack_effect(op.opcode, op.arg, jump=False)
            if op.opname == "JUMP_FORWARD":
                resume = op.argval
            elif depth <= 1 and not re.search("JUMP|NOT_TAKEN|POP_TOP", op.opname):
                return op.opname in _CALL
    return False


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
