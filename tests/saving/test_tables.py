"""No field of a model's records is left out of its file."""

from dataclasses import fields, is_dataclass

from tandemfit._io.records import Record
from tandemfit._models.storage.automatic import OF_AUTOMATIC
from tandemfit._models.storage.records import CURVES


def records_in(field):
    if isinstance(field, Record):
        yield field
        for inner in field.fields.values():
            yield from records_in(inner)
    elif hasattr(field, "field"):
        yield from records_in(field.field)


def test_every_field_is_in_its_storage_table():
    records = [*records_in(OF_AUTOMATIC["automatic"]), *records_in(CURVES)]
    assert {"Automatic", "Later", "Basis", "Curves"} <= {own.cls.__name__ for own in records}
    for record in records:
        cls = record.cls
        names = [own.name for own in fields(cls)] if is_dataclass(cls) else cls._fields
        assert set(record.fields) == set(names), cls.__name__
