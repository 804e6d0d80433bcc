"""Numbers as people write them: 1 234,5  $1,200  (3.5)  12%  4 kg."""

from dataclasses import dataclass

import polars as pl

SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NULL!", "#NAME?")
UNCALCULATED = "#UNCALCULATED"  # stands for a formula that a workbook stores without its result
# In lower case. These mean "missing" among numbers and dates only: as labels they are real.
MISSING_MARKS = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "-nan", "nat", "<na>", "null", "none", "nil", "\\n"}
    | {"-", "--", "–", "—", "?", ".", "..", "...", "…", ":", *map(str.lower, SPREADSHEET_ERRORS)}
)

_LOOKALIKES = {
    **{chr(0xFF10 + digit): str(digit) for digit in range(10)},
    **dict.fromkeys("−–－", "-"),
    **dict.fromkeys("\xa0\u202f\u2009", " "),
    **{"．": ".", "，": ",", "％": "%", "’": "'"},
}
_CURRENCY = r"(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|CAD|AUD|INR|SEK|NOK|DKK|PLN|kr\.?|zł)"
MONEY = f"^{_CURRENCY}$"
_CURRENCY_SIGNS = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
_DURATION = (
    r"^(?:(?<days>-?\d+) days?,? )?(?<sign>[-+])?(?<h>\d+):(?<m>[0-5]\d)"
    r"(?::(?<s>[0-5]\d(?:\.\d+)?))?$"
)
_UNIT = r"(?: [\p{L}°][\p{L}/²³]{0,7}|kg|km|cm|mm|ms|°[CF]?)"
_SHAPE = (
    rf"^(?<open>\()?(?<sign>[-+])? ?(?<before>{_CURRENCY})? ?(?<inner>[-+(])?"
    r"(?<digits>[0-9.,](?:[0-9.,' ]*[0-9.,])?)(?<exponent>[eE][-+]?[0-9]+)?"
    rf"(?<after> ?%| ?{_CURRENCY}|{_UNIT})?(?<close>[-)])?$"
)


@dataclass(frozen=True)
class Spelled:
    """A column's cells, each read both ways. A reading is null where the cell does not allow it."""

    point: pl.Series  # with a decimal point, and commas between thousands
    comma: pl.Series  # with a decimal comma, and points between thousands
    unit: pl.Series  # "%", a currency or a unit; "" if there is none

    def read(self, decimal: str) -> pl.Series:
        return self.point if decimal == "." else self.comma

    @property
    def is_number(self) -> pl.Series:
        return self.point.is_not_null() | self.comma.is_not_null()

    @property
    def is_ambiguous(self) -> pl.Series:
        """Cells such as 1,234, whose two readings differ."""
        return (self.point != self.comma).fill_null(False)

    @property
    def decimal(self) -> str | None:
        """The mark that more of the cells insist on; None if no cell insists."""
        points = (self.point.is_not_null() & self.comma.is_null()).sum()
        commas = (self.comma.is_not_null() & self.point.is_null()).sum()
        return None if points == commas == 0 else "." if points >= commas else ","


def is_missing(cells: pl.Series, stated: tuple[str, ...]) -> pl.Series:
    cells = cells.fill_null("").str.strip_chars()
    return cells.str.to_lowercase().is_in(list(MISSING_MARKS)) | cells.is_in(stated)


def same_unit(first: str, second: str) -> bool:
    """Whether two spellings can be of one unit. No unit at all passes for any."""

    def key(unit: str) -> str:
        return _CURRENCY_SIGNS.get(unit.upper(), unit).lower().rstrip("s.") or unit

    return not first or not second or key(first) == key(second)


def spell_durations(cells: pl.Series) -> pl.Series:
    """Text such as 27:30, 1:02:03.5 or 2 days 03:00:00, in days. Null for any other."""
    pieces = cells.str.strip_chars().str.extract_groups(_DURATION).struct.unnest()
    days, hours, minutes, seconds = (
        pl.col(name).cast(pl.Float64, strict=False) for name in ("days", "h", "m", "s")
    )
    clock = (3600 * hours + 60 * minutes + seconds.fill_null(0)) / 86_400
    signed = pl.when(pl.col("sign") == "-").then(-clock).otherwise(clock)
    return pieces.select((days.fill_null(0) + signed).alias(cells.name)).to_series()


def spell(cells: pl.Series) -> Spelled:
    """Read text in every way that it can be a number. A percentage is a share: 12% is 0.12."""
    text = cells.str.replace_many(_LOOKALIKES).str.strip_chars()
    pieces = text.str.extract_groups(_SHAPE).struct.unnest()

    def piece(name: str) -> pl.Expr:
        return pl.col(name).fill_null("")

    signs = piece("open") + piece("sign") + piece("inner") + "|" + piece("close")
    sign = signs.replace_strict(
        {"|": "", "+|": "", "-|": "-", "|-": "-", "(|)": "-"}, default=None, return_dtype=pl.String
    )
    unit = piece("before") + piece("after").str.strip_chars()
    # Shifting the exponent, rather than dividing, makes 12.3% the very float that 0.123 is.
    power = piece("exponent").str.slice(1).replace("", "0").cast(pl.Int32, strict=False)
    exponent = "e" + (power - 2 * (unit == "%").cast(pl.Int32)).cast(pl.String)

    def reading(decimal: str, thousands: str) -> pl.Expr:
        groups = [rf"[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+" for mark in (thousands, " ", "'")]
        lakhs = [r"[1-9]\d?(?:,\d\d)+,\d{3}"] if thousands == "," else []
        whole = "|".join([r"\d+", *groups, *lakhs])
        valid = pl.col("digits").str.contains(
            rf"^(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)$"
        )
        plain = pl.col("digits").str.replace_many([thousands, " ", "'", decimal], ["", "", "", "."])
        return pl.when(valid).then((sign + plain + exponent).cast(pl.Float64, strict=False))

    read = pieces.select(point=reading(".", ","), comma=reading(",", "."), unit=unit)
    return Spelled(read["point"], read["comma"], read["unit"])
