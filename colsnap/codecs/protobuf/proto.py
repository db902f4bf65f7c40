"""Protobuf message classes from short declarations, with no generated code."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

_Field = descriptor_pb2.FieldDescriptorProto


def declare(**messages: str) -> SimpleNamespace:
    """Build proto3 classes from declarations such as `Dim="1 int64 size, 2 string[] names"`.

    `type[]` is a repeated field, and `type?` one whose presence is kept. The classes live in a
    pool of their own, so they never clash with TensorFlow's.
    """
    file = descriptor_pb2.FileDescriptorProto(name="colsnap.proto", syntax="proto3")
    for name, declaration in messages.items():
        message = file.message_type.add(name=name)
        for entry in filter(str.strip, declaration.split(",")):
            number, written, field_name = entry.split()
            kind = written.rstrip("[]?")
            label = _Field.LABEL_REPEATED if written.endswith("[]") else _Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=int(number), label=label)
            if kind in messages:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
            if written.endswith("?"):
                field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
                message.oneof_decl.add(name=f"_{field_name}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    found = {name: pool.FindMessageTypeByName(name) for name in messages}
    return SimpleNamespace(**{n: message_factory.GetMessageClass(d) for n, d in found.items()})


def parse(kind: Any, data: bytes) -> Any:
    """A message of this kind. Raises ValueError if `data` is none."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise ValueError(f"not a valid {kind.__name__} message") from None
