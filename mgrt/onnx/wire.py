"""Leaving a model's weights in its file, so that protobuf never holds a copy of them.

Protobuf's encoding is a list of (number, kind) tags, each with a value; messages nest as values of
a given length. This walks the large ones, and swaps each tensor's `raw_data` for its place.
"""

from __future__ import annotations

import os
from mmap import mmap

from mgrt.onnx.protos import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

_LARGE = 1 << 14
_MAX_DEPTH = 100  # as in protobuf
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}

# For each message, the fields that lead to tensors, and their messages.
_ROUTES: dict[type, dict[int, type]] = {
    ModelProto: {ModelProto.GRAPH_FIELD_NUMBER: GraphProto},
    GraphProto: {
        GraphProto.NODE_FIELD_NUMBER: NodeProto,
        GraphProto.INITIALIZER_FIELD_NUMBER: TensorProto,
    },
    NodeProto: {NodeProto.ATTRIBUTE_FIELD_NUMBER: AttributeProto},
    AttributeProto: {
        AttributeProto.T_FIELD_NUMBER: TensorProto,
        AttributeProto.G_FIELD_NUMBER: GraphProto,
    },
    TensorProto: {},
}


def without_weights(data: mmap, location: str) -> bytes:
    """A model in which large tensors are external data in `location`, the file that `data` maps.

    Raises ValueError or IndexError if `data` is no message.
    """

    def rewrite(message: type, position: int, end: int, depth: int) -> bytes:
        parts, copied, reference = [], position, b""
        while position < end:
            start = position
            tag, position = _read_varint(data, position)
            number, (body, position) = tag >> 3, _value_bounds(data, position, tag & 7)
            if position > end or depth > _MAX_DEPTH:
                raise ValueError("a field is longer than its message, or nested too deeply")
            if position - body < _LARGE:
                continue
            if message is TensorProto and number == TensorProto.RAW_DATA_FIELD_NUMBER:
                parts.append(data[copied:start])
                copied, reference = position, _reference(location, body, position - body)
            elif number in _ROUTES[message]:
                inner = rewrite(_ROUTES[message][number], body, position, depth + 1)
                parts += [data[copied:start], _field(number, inner)]
                copied = position
        # The reference goes last, since of two values for `data_location` the later one counts.
        return b"".join([*parts, data[copied:end], reference])

    return rewrite(ModelProto, 0, len(data), 0)


def _value_bounds(data: mmap, position: int, kind: int) -> tuple[int, int]:
    if kind in _FIXED_WIDTHS:
        return position, position + _FIXED_WIDTHS[kind]
    if kind not in (_VARINT, _DELIMITED):
        raise ValueError(f"no field is of the kind {kind}")
    number, after = _read_varint(data, position)
    return (position, after) if kind == _VARINT else (after, after + number)


def _reference(location: str, offset: int, length: int) -> bytes:
    encoded = bytes(TensorProto(data_location=TensorProto.EXTERNAL).SerializeToString())
    # By hand, as protobuf would refuse a file's name that is not UTF-8.
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        entry = _field(1, key.encode()) + _field(2, os.fsencode(str(value)))
        encoded += _field(TensorProto.EXTERNAL_DATA_FIELD_NUMBER, entry)
    return encoded


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | _DELIMITED) + _varint(len(content)) + content


def _read_varint(data: mmap, position: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte, position = data[position], position + 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise ValueError("a number has more than 64 bits")


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*encoded, number])
