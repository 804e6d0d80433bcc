"""However a table was saved, it reads as the clean file does, or the cause is named."""

import bz2
import gzip
import io
import lzma
import zipfile
from datetime import date

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from tandemfit import TandemfitError, TandemfitWarning, _limits
from tandemfit._io.tables.options import ReadOptions
from tandemfit._io.tables.reading import open_table

pytestmark = pytest.mark.filterwarnings("ignore::tandemfit.TandemfitWarning")

HEADER = "store,day,price,units\n"
BODY = """\
Genève,2024-01-31,1.5,10
007,2024-02-01,-2.25,20
NA,2024-02-02,3.125,30
07,2024-02-03,4,40
"""
TEXT = HEADER + BODY
CLEAN = pl.DataFrame(
    {
        "store": ["Genève", "007", "NA", "07"],
        "day": [date(2024, 1, 31), date(2024, 2, 1), date(2024, 2, 2), date(2024, 2, 3)],
        "price": [1.5, -2.25, 3.125, 4.0],
        "units": [10, 20, 30, 40],
    }
)


def zipped(**members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in members.items():
            archive.writestr(f"{name}.csv", text)
    return buffer.getvalue()


def workbook(**sheets):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"default_date_format": "dd/mm/yy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return buffer.getvalue()


def parquet(frame):
    buffer = io.BytesIO()
    frame.write_parquet(buffer)
    return buffer.getvalue()


ROWS = [CLEAN.columns, *CLEAN.rows()]
SILENT = {
    "clean": TEXT,
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "no final line end": TEXT.strip(),
    "blank rows": "\n" + TEXT.replace("\n", "\n\n  \n,,,\n"),
    "padded": TEXT.replace(",", " , "),
    "quoted": '"' + TEXT.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "padded and quoted": '"' + TEXT.strip().replace(",", '" , "').replace("\n", '"\n"') + '"',
    "trailing separators": TEXT.replace("\n", ",\n"),
    "trailing separators on data only": HEADER + BODY.replace("\n", ",\n"),
    "decomposed accents": TEXT.replace("è", "e\u0300"),
    "utf-8 mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-32": TEXT.encode("utf-32"),
    "gzip": gzip.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "zip": zipped(table=TEXT),
    "workbook": workbook(data=ROWS),
    "parquet": parquet(CLEAN),
}
NOTICED = {
    "semicolons": (TEXT.replace(",", ";"), "semicolons.*--separator"),
    "tabs": (TEXT.replace(",", "\t"), "tabs.*--separator"),
    "bars": (TEXT.replace(",", "|"), "--separator"),
    "spaces": (TEXT.replace(",", "   "), "spaces.*--separator"),
    "decimal commas": (TEXT.replace(",", ";").replace(".", ","), "decimal comma.*--decimal"),
    "windows": (TEXT.encode("cp1252"), "Windows-1252.*--encoding"),
    "title": ("Sales, 2024\n\n" + TEXT, "row 3.*--header-row"),
    "padded title": ("Sales,,,\n,,,\n" + TEXT, "row 3.*--header-row"),
    "details": ("Exported,2024-03-01\nBy,Accounts\n" + TEXT, "row 3.*--header-row"),
    "group names": ("Where,,Sales,\n" + TEXT, "row 2.*--header-row"),
    "separator line": ("sep=;\n" + TEXT.replace(",", ";"), "row 2.*--header-row"),
    "units": (HEADER + ",,EUR,pieces\n" + BODY, "Row 2 .* units"),
    "dashes": (HEADER + "---,---,-,-\n" + BODY, "Row 2 .* units"),
    "totals": (TEXT + "Total,,6.375,100\n", "'Total'.*--footer-rows"),
    "footnote": (TEXT + ",,,\nSource: tills,,,\n", "'Source: tills'.*--footer-rows"),
    "cover sheet": (workbook(cover=[["Report"]], data=[["Sales"], [], *ROWS]), "'data'.*--sheet"),
}
REFUSED = {
    "empty": ("", "is empty"),
    "only a header": (HEADER, "no rows"),
    "no header": (BODY, "no header.*--header-row 0"),
    "long row": (TEXT.replace("007", "0,07"), "row 3 has 5 cells, but the header has 4"),
    "short row": (TEXT.replace("-2.25,", ""), "row 3 has 3 cells"),
    "cut short": (TEXT[:-6], "row 5 has 2 cells"),
    "open quote": (TEXT.replace("007", '"007'), "row 3: a quote"),
    "two open quotes": (TEXT.replace("007", '"007').replace("\n07", '\n"07'), "row 3: a quote"),
    "unmarked utf-16": (TEXT.encode("utf-16-le"), "--encoding utf-16-le"),
    "json": ('{"store": 1}', "not a CSV, Parquet or Excel file"),
    "cut gzip": (gzip.compress(TEXT.encode())[:-9], "Cannot unpack"),
    "cut workbook": (workbook(data=ROWS)[:900], "Cannot unpack"),
    "cut parquet": (parquet(CLEAN)[:-9], "Cannot read the Parquet file"),
    "two tables": (zipped(a=TEXT, b=TEXT), "several tables"),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("layout") / "table [1].csv"

    def read(content, expected=(), **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        table = open_table(path, ReadOptions(**options), expected=expected)
        return table.scan(labels=["store", "column_1"]).read()

    return read


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", SILENT)
def test_reads_as_the_clean_file_without_a_word(read, case):
    assert_frame_equal(read(SILENT[case]), CLEAN)


@pytest.mark.parametrize("case", NOTICED)
def test_reads_as_the_clean_file_and_tells_its_guess(read, case):
    content, notice = NOTICED[case]
    with pytest.warns(TandemfitWarning, match=notice):
        assert_frame_equal(read(content), CLEAN)
    assert_frame_equal(read(content, expected=["Store", "units"]), CLEAN)


@pytest.mark.parametrize("case", REFUSED)
def test_refusal_names_the_cause(read, case):
    content, cause = REFUSED[case]
    with pytest.raises(TandemfitError, match=cause):
        read(content)


@pytest.mark.filterwarnings("error")
def test_stated_options_replace_guesses(read):
    text = "a;b;c;d\n" + TEXT.replace(",", ";").replace(".", ",") + "Mean;;1;2\n"
    options = {"separator": ";", "decimal": ",", "header_row": 2, "footer_rows": 1}
    assert_frame_equal(read(text.encode("utf-16-le"), encoding="utf-16-le", **options), CLEAN)
    assert read(BODY, header_row=0).columns == ["column_1", "column_2", "column_3", "column_4"]
    assert read(TEXT + "Total,,1,2\n", footer_rows=0)["store"][-1] == "Total"
    assert read(workbook(data=ROWS, small=[["x"], [1]]), sheet="2").rows() == [(1,)]


def test_an_opendocument_sheet_is_read_though_its_merged_cells_are_unknown(tmp_path):
    cells = (
        'office:value-type="string" office:string-value="y"',
        *(f'office:value-type="float" office:value="{value}"' for value in (1.5, 2.5)),
    )
    rows = "".join(f"<table:table-row><table:table-cell {own}/></table:table-row>" for own in cells)
    with zipfile.ZipFile(path := tmp_path / "table.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="Sheet">{rows}</table:table>')
    assert open_table([path]).scan().read().to_dict(as_series=False) == {"y": [1.5, 2.5]}


def test_a_task_called_total_is_data(read):
    assert read("store,y\nTotal,1\nShell,2\nTotal,3\n")["y"].to_list() == [1, 2, 3]


def test_stray_and_multiline_quotes(read):
    table = read('store,y\n5" screen,1\n"two\nlines, ""quoted""",2\n6" screen,3\n')
    assert table["store"].to_list() == ['5" screen', 'two\nlines, "quoted"', '6" screen']


def test_odd_headers(read):
    assert read(",x,x, y \n0,1,2,3\n1,4,5,6\n").columns == ["column_1", "x", "x_2", "y"]
    assert read("^x$,*\n1,2\n,\n3,\n").rows() == [(1, 2), (3, None)]
    assert read("region,2022,2023\nNorth,1.5,2\nSouth,7,1\n").columns == ["region", "2022", "2023"]
    assert read("date,0,1,OT\n2020-01-01,5,2,1\n2020-01-02,7,1,1\n").shape == (2, 4)
    assert read('"x" "y"\n"1" 5 6\n"2" 7 8\n').rows() == [(1, 5, 6), (2, 7, 8)]


def test_in_a_single_column_a_blank_row_is_a_missing_value(read):
    assert read("y\n1,5\n\n2,5\n\n")["y"].to_list() == [1.5, None, 2.5]


def test_limits(read, monkeypatch):
    monkeypatch.setattr(_limits, "MAX_COLUMNS", 3)
    with pytest.raises(TandemfitError, match=r"4 columns .* over the limit of 3"):
        read(TEXT)
    monkeypatch.setattr(_limits, "MAX_ROW_BYTES", 100)
    with pytest.raises(TandemfitError, match="row longer than the limit"):
        read("x\n" + "1" * 2_000_000)


NAMES = st.builds(
    str.__add__,
    st.sampled_from(["x", "price", "Durée", "max. speed", "T1", "e"]),
    st.sampled_from(["", " (%)", "_2", ", net", "; EUR", " 2024"]),
)


@settings(max_examples=40)
@given(
    names=st.lists(NAMES, min_size=2, max_size=6, unique=True),
    separator=st.sampled_from(",;\t|"),
    title=st.sampled_from(["", "Report\n", "Report\n\n", "Sales, by store; 2024\n\n", "# note\n"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    count=st.integers(3, 30),
)
def test_any_header_is_found(read, names, separator, title, line_end, encoding, count):
    table = pl.DataFrame({n: [i * j + 0.5 for i in range(count)] for j, n in enumerate(names)})
    text = (title + table.write_csv(separator=separator)).replace("\n", line_end)
    assert_frame_equal(read(text.encode(encoding)), table)


@settings(max_examples=100)
@given(st.text('ab1,;."\n\r \t-', max_size=40))
def test_any_text_gives_a_table_or_a_clear_error(read, text):
    try:
        assert not read(text).is_empty()
    except TandemfitError as error:
        assert "table [1].csv" in str(error)


def test_series_named_by_numbers_beside_a_date_column_make_a_header(tmp_path):
    path = tmp_path / "wide.csv"
    path.write_text("day,101,205,07\n2024-01-31,1,2,3\n2024-02-01,4,5,6\n2024-02-02,7,8,9\n")
    assert list(open_table([str(path)], ReadOptions()).columns) == ["day", "101", "205", "07"]
