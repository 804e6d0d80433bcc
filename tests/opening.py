"""Tables opened in one call, as the commands open them in two."""

from tandemfit._io.tables.options import ReadOptions
from tandemfit._io.tables.reading import open_table


def scan_table(paths, options=None, **columns):
    expected = [name for names in columns.values() if names is not True for name in names]
    table = open_table(paths, options or ReadOptions(), expected=expected)
    return table.scan(**columns, features=True)


def read_table(paths, options=None, **columns):
    return scan_table(paths, options, **columns).read()
