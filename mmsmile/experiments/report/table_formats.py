"""Tables, and their serialization to Markdown, CSV and LaTeX with user-provided names escaped."""

import csv
import io
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from mmsmile.evaluation.functional.confidence_interval import PERCENTAGE_BOUNDS, Estimate

LATEX_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "−": "$-$",
}
MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\`*_\[\]<>|&~$]")
# An estimate takes one CSV column for its mean, and one for each of these.
CSV_ESTIMATE_SUFFIXES = ("low", "high", "min", "max")


class Column(NamedTuple):
    """A table column.

    Attributes:
        title: The header.
        decimals: Number of decimal places of an estimate.
        signed: Whether positive estimates have a plus sign.
        bounds: The range of the column's metric.
    """

    title: str
    decimals: int = 1
    signed: bool = False
    bounds: tuple[float, float] = PERCENTAGE_BOUNDS

    def format_value(self, value: Any) -> str:
        """Format one value as a single line.

        Args:
            value: A string, an integer, an `Estimate` or None.

        Returns:
            The text. An estimate includes its confidence interval or, without one, its range.
        """
        if not isinstance(value, Estimate):
            return "" if value is None else " ".join(str(value).split())
        mean = self._format_number(value.mean)
        if value.half_width is not None:
            return f"{mean} ± {value.half_width:.{self.decimals}f}"
        if value.extremes is not None:
            minimum, maximum = map(self._format_number, value.extremes)
            return f"{mean} ({minimum} to {maximum})"
        return mean

    def _format_number(self, number: float) -> str:
        # Adding 0 turns −0.0 into 0.0.
        rounded = round(number, self.decimals) + 0
        sign = "+" if self.signed else ""
        return f"{rounded:{sign}.{self.decimals}f}".replace("-", "−")


# The leading columns of a table of means, and of a table of paired differences.
MEAN_KEY_COLUMNS = (Column("Data"), Column("Method"), Column("n"))
DIFFERENCE_KEY_COLUMNS = (Column("Data"), Column("Method"), Column("Baseline"), Column("n"))


@dataclass(frozen=True)
class Table:
    """A report table.

    Attributes:
        name: The stem of its file names.
        title: Its heading in the HTML page.
        columns: The columns.
        rows: One value per column: a string, an integer, an `Estimate` or None. A row's first
            integer is its number of runs.
    """

    name: str
    title: str
    columns: list[Column]
    rows: list[list[Any]]

    def drop_empty_columns(self) -> Self:
        """Return a copy without the columns whose values are all None."""
        indices = [
            index
            for index in range(len(self.columns))
            if any(row[index] is not None for row in self.rows)
        ]
        columns = [self.columns[index] for index in indices]
        rows = [[row[index] for index in indices] for row in self.rows]
        return replace(self, columns=columns, rows=rows)

    def is_text_column(self, index: int) -> bool:
        """Check whether a column is left-aligned.

        Args:
            index: The column index.

        Returns:
            Whether all its values are strings.
        """
        return all(isinstance(row[index], str) for row in self.rows)

    def format_rows(self) -> list[list[str]]:
        """Return the header and then each row, as unescaped strings."""
        header = [column.title for column in self.columns]
        return [header, *map(self._format_row, self.rows)]

    def to_markdown(self) -> str:
        """Return the table in GitHub-flavored Markdown."""
        lines = [
            [MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\g<0>", text) for text in row]
            for row in self.format_rows()
        ]
        lines.insert(1, self._list_alignments(left="---", right="---:"))
        return "".join(f"| {' | '.join(line)} |\n" for line in lines)

    def to_latex(self) -> str:
        """Return the table as a LaTeX `tabular` that uses the booktabs package."""
        escapes = str.maketrans(LATEX_ESCAPES)
        header, *body = (
            " & ".join(text.translate(escapes) for text in row) + r" \\"
            for row in self.format_rows()
        )
        alignments = "".join(self._list_alignments(left="l", right="r"))
        lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", header, r"\midrule", *body]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])

    def to_csv(self) -> str:
        """Return the table as CSV, with each estimate's unrounded mean, interval and range."""
        csv_columns: list[tuple[Any, ...]] = []
        for column, values in zip(self.columns, zip(*self.rows, strict=True), strict=True):
            if any(isinstance(value, Estimate) for value in values):
                titles = [column.title]
                titles += [f"{column.title} {suffix}" for suffix in CSV_ESTIMATE_SUFFIXES]
                csv_columns += zip(titles, *map(_split_estimate, values), strict=True)
            else:
                csv_columns.append((column.title, *map(_escape_formula, values)))
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="\n").writerows(zip(*csv_columns, strict=True))
        return buffer.getvalue()

    def _format_row(self, row: list[Any]) -> list[str]:
        """Format a row, appending the sample count to any metric that only some runs have."""
        run_count = next((value for value in row if isinstance(value, int)), None)
        texts = []
        for column, value in zip(self.columns, row, strict=True):
            text = column.format_value(value)
            if isinstance(value, Estimate) and value.sample_count != run_count:
                text += f" (n = {value.sample_count})"
            texts.append(text)
        return texts

    def _list_alignments(self, left: str, right: str) -> list[str]:
        return [left if self.is_text_column(index) else right for index in range(len(self.columns))]


def _split_estimate(estimate: Estimate | None) -> tuple[float | None, ...]:
    """Return the mean, and the values of `CSV_ESTIMATE_SUFFIXES`."""
    if estimate is None:
        return (None,) * (1 + len(CSV_ESTIMATE_SUFFIXES))
    interval: tuple[float | None, float | None] = None, None
    if estimate.half_width is not None:
        interval = estimate.mean - estimate.half_width, estimate.mean + estimate.half_width
    return estimate.mean, *interval, *(estimate.extremes or (None, None))


def _escape_formula(value: Any) -> Any:
    """Prefix a quote to a string that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
