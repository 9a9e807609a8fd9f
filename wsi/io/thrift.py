"""The subset of Thrift's compact protocol that is needed to relocate parts of a Parquet footer.

Values are located, not decoded, so fields that newer Parquet versions add are preserved.
"""

_TRUE, _FALSE, _BYTE, _I16, _I32, I64, _DOUBLE, _BINARY, LIST, _SET, _, _STRUCT = range(1, 13)
_LONG_LIST = 15
STOP = b"\0"


def encode_integer(value: int) -> bytes:
    """Return the zigzag varint of the non-negative `value`."""
    return _encode_varint(value << 1)


def decode_integer(data: bytes) -> int:
    """Return the non-negative integer whose zigzag varint is `data`."""
    return _read_varint(data, 0)[0] >> 1


def encode_field_header(id_delta: int, field_type: int) -> bytes:
    """Return the header of a field whose id exceeds the previous field's by `id_delta`."""
    return bytes([id_delta << 4 | field_type])


def encode_struct_list(structs: list[bytes]) -> bytes:
    """Return the list of the encoded `structs`."""
    header = bytes([min(len(structs), _LONG_LIST) << 4 | _STRUCT])
    size = _encode_varint(len(structs)) if len(structs) >= _LONG_LIST else b""
    return b"".join([header, size, *structs])


def find_field(data: bytes, position: int, field_id: int) -> int:
    """Return the start of the value of `field_id` in the struct at `position`."""
    return locate_fields(data, position, field_id)[1]


def locate_fields(
    data: bytes, position: int, stop_id: int | None = None
) -> tuple[dict[int, slice], int]:
    """Return the slice of each value, by field id, of the struct at `position`, and its end.

    With `stop_id`, parsing ends at the start of that field's value.
    """
    fields: dict[int, slice] = {}
    field_id = 0
    while header := data[position]:
        position += 1
        if header >> 4:
            field_id += header >> 4
        else:
            zigzag_id, position = _read_varint(data, position)
            field_id = zigzag_id >> 1
        if field_id == stop_id:
            return fields, position
        start, position = position, _skip_value(data, position, header & 15)
        fields[field_id] = slice(start, position)
    return fields, position + 1


def locate_elements(data: bytes, position: int) -> tuple[list[slice], int]:
    """Return the slice of each element of the list at `position`, and its end."""
    size, element_type = divmod(data[position], 16)
    position += 1
    if size == _LONG_LIST:
        size, position = _read_varint(data, position)
    elements = []
    for _ in range(size):
        # A boolean takes one byte in a list, and none in a struct.
        start, position = position, _skip_value(data, position, max(element_type, _BYTE))
        elements.append(slice(start, position))
    return elements, position


def _skip_value(data: bytes, position: int, value_type: int) -> int:
    """Return the end of the value of `value_type` at `position`."""
    if value_type in (_I16, _I32, I64):
        return _read_varint(data, position)[1]
    if value_type == _BINARY:
        return sum(_read_varint(data, position))
    if value_type == _STRUCT:
        return locate_fields(data, position)[1]
    if value_type in (LIST, _SET):
        return locate_elements(data, position)[1]
    return position + {_TRUE: 0, _FALSE: 0, _BYTE: 1, _DOUBLE: 8}[value_type]


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the varint at `position`, and its end."""
    value = shift = 0
    while (byte := data[position]) > 127:
        value, shift, position = value | (byte & 127) << shift, shift + 7, position + 1
    return value | byte << shift, position + 1


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
