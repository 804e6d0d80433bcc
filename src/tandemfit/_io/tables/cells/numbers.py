"""Numbers as people write them: 1 234,5  $1,200  (3.5)  12%  4 kg  <0.5  27:30."""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

SPREADSHEET_ERRORS = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NULL!", "#NAME?")
UNCALCULATED = "#UNCALCULATED"  # stands for a formula that a workbook stores without its result
# In lower case. These mean "missing" among numbers and dates only: as labels they are real.
MISSING_MARKS = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "-nan", "nat", "<na>", "null", "none", "nil", "\\n"}
    | {"-", "--", "–", "—", "?", ".", "..", "...", "…", ":", *map(str.lower, SPREADSHEET_ERRORS)}
)
TRUTHS = {"true": True, "false": False}
BOUND = re.compile(r"(?:(?P<below><=?|≤)|>=?|≥) ?(?P<limit>.*[0-9].*)")
"""A censored value, such as one under a detection limit."""

_LOOKALIKES = str.maketrans(
    "０１２３４５６７８９−–－\xa0\u202f\u2009．，％’", "0123456789---   .,%'"
)
_CURRENCY = (
    r"(?:[A-Z]{0,2}[$¢-¥֏؋৳฿៛\u20a0-\u20c0﷼﹩＄￠￡￥￦]"
    r"|USD|EUR|GBP|CHF|JPY|CNY|CAD|AUD|INR|SEK|NOK|DKK|PLN|kr\.?|zł)"
)
_CURRENCY_SIGNS = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
_UNIT = r"(?: (?:[^\W\d_]|°)(?:[^\W\d_]|/){0,7}|kg|km|cm|mm|ms|°[CF]?)"
_PLAIN = re.compile(r"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?)", re.I | re.A)
_SHAPE = re.compile(
    rf"(?P<open>\()?(?P<sign>[-+])? ?(?P<before>{_CURRENCY})? ?(?P<inner>[-+(])?"
    r"(?P<digits>[0-9.,](?:[0-9.,' ]*[0-9.,])?)(?:[eE](?P<power>[-+]?[0-9]{1,9}))?"
    rf"(?P<after> ?%| ?{_CURRENCY}|{_UNIT})?(?P<close>[-)])?"
)
_SIGNS = {"|": "", "+|": "", "-|": "-", "|-": "-", "(|)": "-"}
_THOUSANDS = r"\d+|[1-9]\d{0,2}(?P<mark>[%s '])\d{3}(?:(?P=mark)\d{3})*"
_LAKHS = r"[1-9]\d?(?:,\d\d)+,\d{3}"
# By decimal mark: the digits that it allows, and how they are made plain.
_READINGS = {
    ".": (
        re.compile(rf"(?:{_THOUSANDS % ','}|{_LAKHS})(?:\.\d*)?|\.\d+"),
        str.maketrans("", "", ", '"),
    ),
    ",": (re.compile(rf"(?:{_THOUSANDS % '.'})(?:,\d*)?|,\d+"), str.maketrans(",", ".", ". '")),
}
_DURATION = re.compile(
    r"(?:(-?\d+) days?,? )?([-+])?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?", re.ASCII
)


class Spelled(NamedTuple):
    """A cell read both ways. A reading is None where the cell does not allow it."""

    point: float | None  # with a decimal point, and commas between thousands
    comma: float | None  # with a decimal comma, and points between thousands
    unit: str = ""  # "%", a currency or a unit

    def read(self, decimal: str) -> float | None:
        return self.point if decimal == "." else self.comma

    @property
    def decimal(self) -> str | None:
        """The mark that the cell insists on. 12 and 1,234 insist on none."""
        return "." if self.comma is None else "," if self.point is None else None


def spell(cell: str) -> Spelled | None:
    """Read text in every way that it can be a number. A percentage is a share: 12% is 0.12."""
    text = (cell if cell.isascii() else cell.translate(_LOOKALIKES)).strip()
    if text[-4:-3] != "." and is_plain(text):  # 1.234 has a second reading
        return Spelled(float(text), None if "." in text else float(text))
    if not (found := _SHAPE.fullmatch(text)):
        return None
    opening, sign, before, inner, digits, power, after, closing = found.groups("")
    if (minus := _SIGNS.get(f"{opening}{sign}{inner}|{closing}")) is None:
        return None
    unit = before + after.strip()
    # Shifting the exponent, rather than dividing, makes 12.3% the very float that 0.123 is.
    exponent = int(power or 0) - 2 * (unit == "%")
    point, comma = (
        float(f"{minus}{digits.translate(plain)}e{exponent}") if allowed.fullmatch(digits) else None
        for allowed, plain in _READINGS.values()
    )
    return None if point is None and comma is None else Spelled(point, comma, unit)


def is_plain(cell: str) -> bool:
    """Whether it is a number as programs write them."""
    return _PLAIN.fullmatch(cell) is not None


def decimal_mark(cells: Iterable[Spelled | None]) -> str | None:
    """The mark that more of the cells insist on; None if no cell insists."""
    marks = [cell.decimal for cell in cells if cell and cell.decimal]
    return max(".,", key=marks.count) if marks else None


def is_missing(cell: str, stated: Collection[str] = ()) -> bool:
    cell = cell.strip()
    return cell.lower() in MISSING_MARKS or cell in stated


def is_money(unit: str) -> bool:
    return re.fullmatch(_CURRENCY, unit) is not None


def same_unit(first: str, second: str) -> bool:
    """Whether two spellings can be of one unit. No unit at all passes for any."""

    def key(unit: str) -> str:
        return _CURRENCY_SIGNS.get(unit.upper(), unit).lower().rstrip("s.") or unit

    return not first or not second or key(first) == key(second)


def duration(cell: str) -> float | None:
    """Text such as 27:30, 1:02:03.5 or 2 days 03:00:00, in days."""
    if not (found := _DURATION.fullmatch(cell.strip())):
        return None
    days, sign, hours, minutes, seconds = found.groups("0")
    clock = (3600 * float(hours) + 60 * float(minutes) + float(seconds)) / 86_400
    return float(days) + (-clock if sign == "-" else clock)
