"""A condition typed on the command line, as a pyarrow expression.

It is spelled as in Python, and Python's parser makes its tree. Only the few kinds of node that are
named here are translated, and nothing is ever run.
"""

from __future__ import annotations

import ast
import operator
import warnings
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute, types

from colsnap.codecs import arrow_types, nest
from colsnap.codecs.aliases import Spec
from colsnap.codecs.arrow.flat_rows import is_string
from colsnap.codecs.column import Column
from colsnap.errors import UsageError

_MAX_DEPTH = 50
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_TEXT_TESTS = {
    "startswith": "starts_with",
    "endswith": "ends_with",
    "matches": "match_substring_regex",
}
_EXAMPLE = """score > 0.5 and lang in ["en", "de"]"""


class _Term(NamedTuple):
    """Something that has a value in each element."""

    expression: compute.Expression
    type: pa.DataType
    column: Column | None = None  # if it is one as it stands


def parse(text: str, spec: Spec) -> compute.Expression:
    """The test that a condition stands for, over elements of this spec."""
    try:
        with warnings.catch_warnings(action="ignore"):  # such as of \d in a pattern
            tree = ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = getattr(error, "msg", "it is nested too deeply or is no text")
        raise UsageError(
            f"cannot read the condition {text!r:.200}: {cause}. Write it as in Python, with ==, "
            f"and, or, not: {_EXAMPLE}"
        ) from None
    level: list[ast.AST] = [tree]
    for _ in range(_MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise UsageError(f"a condition may be nested at most {_MAX_DEPTH} levels deep")
    return _Translator(spec).test(tree.body)


def _refusal(node: ast.AST, why: str) -> UsageError:
    return UsageError(f"in the condition, {ast.unparse(node):.100} {why}")


def _joined(join: Callable[[Any, Any], Any], tests: list[compute.Expression]) -> compute.Expression:
    """By halves, since pyarrow recurses as deep as the tree is."""
    half = len(tests) // 2
    return join(_joined(join, tests[:half]), _joined(join, tests[half:])) if half else tests[0]


def _is_constant(node: ast.expr) -> bool:
    signed = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub | ast.UAdd)
    return isinstance(getattr(node, "operand", None) if signed else node, ast.Constant)


def _constant(node: ast.expr, *kinds: type) -> Any:
    with suppress(ValueError):
        if _is_constant(node) and type(value := ast.literal_eval(node)) in kinds:
            return value
    raise _refusal(node, "must be text in quotes" if int not in kinds else "must be a plain value")


class _Translator:
    def __init__(self, spec: Spec) -> None:
        self._spec: Any = {arrow_types.LONE_NAME: spec} if isinstance(spec, Column) else spec
        self._row = pa.struct(arrow_types.schema_of(spec, {}))

    def test(self, node: ast.expr) -> compute.Expression:
        match node:
            case ast.BoolOp(op, values):
                join = operator.and_ if isinstance(op, ast.And) else operator.or_
                return _joined(join, list(map(self.test, values)))
            case ast.UnaryOp(ast.Not(), operand):
                return ~self.test(operand)
            case ast.Compare(left, ops, rest):
                pairs = zip(ops, pairwise([left, *rest]), strict=True)
                return _joined(operator.and_, [self._compared(op, *pair) for op, pair in pairs])
            case ast.Call(ast.Attribute(owner, name), [argument], []) if name in _TEXT_TESTS:
                return self._has_text(_TEXT_TESTS[name], owner, argument)
            case ast.Call(ast.Name("isnan"), [argument], []):
                return self._term(argument).expression.is_nan()
        if not types.is_boolean((term := self._term(node)).type):
            raise _refusal(node, f"is no test. A condition looks like {_EXAMPLE}")
        return term.expression

    def _compared(self, op: ast.cmpop, left: ast.expr, right: ast.expr) -> compute.Expression:
        if isinstance(op, ast.In | ast.NotIn):
            found = self._within(left, right)
            return found if isinstance(op, ast.In) else ~found
        if isinstance(right, ast.Constant) and right.value is None:
            if not isinstance(op, ast.Is | ast.IsNot | ast.Eq | ast.NotEq):
                raise _refusal(right, "has no order; write x is None")
            found = _is_none(self._term(left))
            return found if isinstance(op, ast.Is | ast.Eq) else ~found
        if (compare := _COMPARISONS.get(type(op))) is None:
            raise _refusal(right, "follows 'is', which is only for None; write == or !=")
        if _is_constant(right):
            return compare((term := self._term(left)).expression, _value(right, term))
        term = self._term(right)
        if _is_constant(left):
            return compare(compute.scalar(_value(left, term)), term.expression)
        return compare(self._term(left).expression, term.expression)

    def _within(self, left: ast.expr, right: ast.expr) -> compute.Expression:
        if not isinstance(right, ast.Tuple | ast.List | ast.Set):
            if _is_constant(right):  # ("en") is no tuple, which is easily missed
                raise _refusal(right, "follows 'in', and is no list; write it in square brackets")
            return self._has_text("match_substring", right, left)
        term = self._term(left)
        values = [_value(node, term) for node in right.elts]
        tests = [term.expression == value for value in values if value.type != term.type]
        own = pa.array([value for value in values if value.type == term.type], term.type)
        # Like a comparison, and unlike `isin` by itself, this says nothing of a None.
        unknown = compute.scalar(pa.scalar(None, pa.bool_()))
        listed = compute.if_else(term.expression.is_null(), unknown, term.expression.isin(own))
        return _joined(operator.or_, [listed, *tests])

    def _has_text(self, function: str, owner: ast.expr, part: ast.expr) -> compute.Expression:
        if not is_string((term := self._term(owner)).type):
            raise _refusal(owner, "is no text or bytes, so nothing can be looked for in it")
        wanted = _constant(part, str, bytes)
        if function == "match_substring" and isinstance(wanted, str) and wanted.isascii():
            # pyarrow finds the same text about four times quicker as a regular expression.
            function, wanted = "match_substring_regex", "".join(f"\\x{ord(c):02x}" for c in wanted)
        return getattr(compute, function)(term.expression, wanted)

    def _term(self, node: ast.expr) -> _Term:
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "len" and len(node.args) == 1:
            return _length(node, self._field(node.args[0]))
        expression, kind, column = term = self._field(node)
        if types.is_dictionary(kind):
            return _Term(expression.cast(kind.value_type), kind.value_type, column)
        if types.is_float16(kind):  # which pyarrow does not compare
            return _Term(expression.cast(pa.float32()), pa.float32(), column)
        return term

    def _field(self, node: ast.expr) -> _Term:
        keys, branch, kind = self._keys(node), self._spec, self._row
        for key in keys:
            names = [field.name for field in kind] if types.is_struct(kind) else []
            if isinstance(branch, Column) and branch.is_json:
                raise _refusal(node, "lies inside JSON, which a condition sees only as a whole")
            if key not in names:
                raise _refusal(
                    node, f"is no column: found {names[:50]} there. Text needs quotes of its own"
                )
            below = {str(name): child for name, child in (nest.children(branch) or {}).items()}
            branch, kind = below.get(key), kind[key].type
        column = branch if isinstance(branch, Column) else None
        return _Term(compute.field(*keys), kind, column)

    def _keys(self, node: ast.expr) -> list[str]:
        match node:
            case ast.Name(name):
                return [name]
            case ast.Attribute(owner, name):
                return [*self._keys(owner), name]
            case ast.BinOp(owner, ast.Div(), ast.Name(name)):  # as `info` prints a nested column
                return [*self._keys(owner), name]
            case ast.Subscript(owner, key):
                return [*self._keys(owner), str(_constant(key, str, int))]
            case ast.Call(ast.Name("column"), [_, *_] as keys, []):
                return [str(_constant(key, str, int)) for key in keys]
        raise _refusal(node, f"stands where a column should. A condition looks like {_EXAMPLE}")


def _is_none(term: _Term) -> compute.Expression:
    absent = term.expression.is_null()
    if term.column and term.column.is_json:
        return absent | (term.expression.cast(pa.large_string()) == "null")
    return absent


def _length(node: ast.expr, term: _Term) -> _Term:
    expression, kind, column = term
    if column and column.stores_shapes:
        shapes = compute.struct_field(expression.cast(kind.storage_type), "shape")
        found = compute.list_element(shapes, 0)
    elif kind in (pa.string(), pa.large_string()):
        found = compute.utf8_length(expression)
    elif is_string(kind):
        found = compute.binary_length(expression)
    elif types.is_list(kind) or types.is_large_list(kind):
        found = compute.list_value_length(expression)
    else:
        raise _refusal(node, f"needs text, bytes or rows of varying length; found {column or kind}")
    return _Term(found.cast(pa.int64()), pa.int64())


def _value(node: ast.expr, beside: _Term) -> pa.Scalar:
    """A constant, as what it is compared with would hold it."""
    value, (_, kind, column) = _constant(node, bool, int, float, str, bytes), beside
    if column and column.classes and isinstance(value, str):
        if value not in column.classes:
            raise _refusal(node, f"is none of the classes {list(column.classes[:50])}")
        value = column.classes.index(value)
    number = type(value) in (int, float)
    with suppress(pa.ArrowException, OverflowError, ValueError):
        if number and types.is_floating(kind):
            # 0.1 is to equal a float32 that was written as 0.1.
            narrow = np.float16 if column and column.dtype == "float16" else f"f{kind.byte_width}"
            with np.errstate(over="ignore"):
                rounded = float(np.array(value, narrow))
            return pa.scalar(rounded, kind) if np.isfinite(rounded) else pa.scalar(float(value))
        if number and types.is_decimal(kind):
            return pa.scalar(Decimal(str(value)))
        if number and types.is_integer(kind):
            with suppress(pa.ArrowException, OverflowError):
                return (
                    pa.scalar(value).cast(kind) if type(value) is float else pa.scalar(value, kind)
                )
            return pa.scalar(value)
        if isinstance(value, str) and types.is_temporal(kind) and not types.is_duration(kind):
            return pa.scalar(value).cast(kind)
        if is_string(kind) if isinstance(value, str | bytes) else not number and kind == pa.bool_():
            return pa.scalar(value, kind)
    raise _refusal(node, f"cannot be compared with {column or kind}")
