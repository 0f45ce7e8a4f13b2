"""A table in LaTeX, laid out to fit a two-column article. It needs only the package booktabs.

Widths are estimated, in points. A table that is too wide is cut into panels, one above the other,
and one that is too long goes on in further floats.
"""

import math
import re
import textwrap
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from logitbank.pipeline.report.table import Cell, Spread, Table, shown

# Of the class `article`, whose page is narrower than the journals'.
COLUMN_WIDTH, TEXT_WIDTH = 229.0, 469.0
PADDING = 4
LINES_A_FLOAT = 38
# At \footnotesize. Every other character counts as wide as a digit.
CHARACTER = 4.35
WIDTHS = {**dict.fromkeys("iljtfr .,:;'-()[]!|", 3.2), **dict.fromkeys("mwMW%@&#<>+=±×−—~", 7.4)}
CAPITAL = 6.6
# Text that is wider is wrapped, if the table would not fit otherwise.
NARROW_TEXT = 62.0
HEAD_CHARACTERS = 11
# Of a character beyond the Latin alphabets, which TeX may have to show by its code.
CODE, LAST_LATIN = 19.0, "\u017f"
# These are set as mathematics, which every TeX has the fonts for.
SYMBOLS = {
    "αβγδεζηθικλμνξπρστυφχψω": "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda "
    "mu nu xi pi rho sigma tau upsilon phi chi psi omega",
    "ΓΔΘΛΞΠΣΥΦΨΩ": "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega",
    "±×≥≤≈≠≡∞∆": "pm times geq leq approx neq equiv infty Delta",
    "→←↔↑↓⇒": "rightarrow leftarrow leftrightarrow uparrow downarrow Rightarrow",
}
ESCAPES = str.maketrans(
    {
        **{special: f"\\{special}" for special in "&%$#_{}"},
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
        **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
        **{"`": "{}`", '"': "''", "−": "$-$"},
        **{chr(control): " " for control in (*range(32), 127)},
        **{
            symbol: f"$\\{name}$"
            for symbols, names in SYMBOLS.items()
            for symbol, name in zip(symbols, names.split(), strict=True)
        },
    }
)
# pdfLaTeX stops at a character that it has no command for, which is \u8: and the character, or that
# the font's encoding lacks. These give it something to print. Other engines do not use them.
STAND_INS = (
    r"\def\standin#1#2{\ifcsname u8:\detokenize{#1}\endcsname\else\ifdefined\CJKfamily\else"
    r"\expandafter\def\csname u8:\detokenize{#1}\endcsname{{\tiny[#2]}\allowbreak}\fi\fi}"
    r"\def\TextSymbolUnavailable#1{[?]}"
)


@dataclass
class Column:
    group: str
    head: list[str]  # its lines
    cells: list[str]  # in LaTeX
    widths: list[float]
    is_text: bool
    wrapped_at: float | None = None

    @property
    def width(self) -> float:
        head = max(map(_width, self.head), default=0)
        return max(head, self.wrapped_at or max(self.widths, default=0)) + 2 * PADDING

    def lines(self, row: int) -> int:
        return math.ceil(1.15 * self.widths[row] / self.wrapped_at) if self.wrapped_at else 1


def latex(table: Table) -> str:
    first, *others = columns = list(_columns(table))
    _wrap(columns)
    panels = list(_panels(first, others))
    is_narrow = max(sum(column.width for column in own) for own in panels) <= COLUMN_WIDTH
    kind = "table" if is_narrow else "table*"
    floats = []
    for n, parts in enumerate(_floats(panels, len(table.rows))):
        caption = f"{table.heading} {table.caption}{_legend(table)}"
        caption = f"{table.heading} Continued." if n else caption
        label = re.sub(r"[^\w+-]", "-", table.name, flags=re.ASCII) + (f"-{n + 1}" if n else "")
        lines = [
            rf"\caption{{{_escaped(caption)}}}\label{{tab:{label}}}",
            rf"\smallskip\footnotesize\setlength{{\tabcolsep}}{{{PADDING}pt}}",
            "\n\\par\\medskip\n".join(_tabular(*part) for part in parts),
        ]
        lines = [rf"\begin{{{kind}}}[tp]\centering", *_stand_ins("".join(lines)), *lines]
        floats.append("\n".join([*lines, rf"\end{{{kind}}}", ""]))
    return "\n".join(floats)


def _stand_ins(text: str) -> list[str]:
    """Lines after which any text compiles. A character that TeX cannot set is shown by its code."""
    characters = sorted(c for c in set(text) if not c.isascii())
    lines = [rf"\standin{{{character}}}{{{ord(character):04X}}}%" for character in characters]
    return [f"{STAND_INS}%", *lines] if lines else []


def _escaped(text: str) -> str:
    return unicodedata.normalize("NFC", shown(text)).translate(ESCAPES)


def _width(text: str) -> float:
    def of(c: str) -> float:
        if c > LAST_LATIN and ord(c) not in ESCAPES:
            return CODE
        return CAPITAL if c.isupper() or not c.isascii() else CHARACTER

    return sum(WIDTHS.get(c) or of(c) for c in text)


def _lines(text: str, characters: float) -> list[str]:
    """The text in lines as wide as this many capitals, or narrower."""
    widest = CODE if any(_width(c) == CODE for c in text) else CAPITAL
    return textwrap.wrap(shown(text), max(1, int(characters * CAPITAL / widest)))


def _legend(table: Table) -> str:
    shares = [n for n, name in enumerate(table.header) if name not in table.not_shares]
    has_shares = any(isinstance(row[n], float | Spread) for row in table.rows for n in shares)
    bold = " The best is in bold." if table.best_cells() else ""
    return f" Scores are in per cent.{bold}" if has_shares else ""


def _columns(table: Table) -> Iterator[Column]:
    best, groups = table.best_cells(), table.groups or [""] * len(table.header)
    for n, (name, group) in enumerate(zip(table.header, groups, strict=True)):
        is_share = name not in table.not_shares
        cells = [_cell(row[n], is_share, (m, n) in best) for m, row in enumerate(table.rows)]
        widths = [width for _, width in cells]
        room = int(min(max(widths, default=0), NARROW_TEXT) / CHARACTER)
        head = _lines(name.removeprefix(f"{group}: "), max(HEAD_CHARACTERS, room))
        yield Column(group, head, [text for text, _ in cells], widths, table.is_text[n])


def _cell(cell: Cell, is_share: bool, is_best: bool) -> tuple[str, float]:
    def number(value: float) -> str:
        text = f"{100 * value:z.1f}" if is_share else f"{value:z.3f}"
        return "" if math.isnan(value) else text.replace("-", "−")

    if not isinstance(cell, float | Spread):
        text = f"{cell:,}" if isinstance(cell, int) else shown(cell)
        return _escaped(text), _width(text)
    mean, spread = (cell.mean, number(cell.deviation)) if isinstance(cell, Spread) else (cell, "")
    text, width = _escaped(number(mean)), 1.15 * _width(number(mean))
    text = rf"\textbf{{{text}}}" if is_best else text
    if spread:
        return rf"{text}{{\tiny\,$\pm${spread}}}", width + 0.85 * _width(f"±{spread}")
    return text, width


def _wrap(columns: Sequence[Column]) -> None:
    """Long text shares what room the other columns leave."""
    long = [c for c in columns if c.is_text and max(c.widths, default=0) > NARROW_TEXT]
    room = TEXT_WIDTH - sum(column.width for column in columns if column not in long)
    for n, column in enumerate(sorted(long, key=lambda column: column.width)):
        share = max(1.3 * NARROW_TEXT, room / (len(long) - n) - 2 * PADDING)
        column.wrapped_at = math.floor(share) if max(column.widths) > share else None
        room -= column.width


def _panels(first: Column, others: Sequence[Column]) -> Iterator[list[Column]]:
    """Each starts with the first column again. A group is divided only if it fits no panel."""
    panel = [first]
    for group, members in groupby(others, lambda column: column.group):
        columns = list(members)
        is_whole = group and sum(column.width for column in (first, *columns)) <= TEXT_WIDTH
        for piece in [columns] if is_whole else ([column] for column in columns):
            if len(panel) > 1 and sum(column.width for column in (*panel, *piece)) > TEXT_WIDTH:
                yield panel
                panel = [first]
            panel += piece
    yield panel


def _floats(
    panels: list[list[Column]], rows: int
) -> Iterator[list[tuple[list[Column], list[int]]]]:
    """Each float's panels, with the rows that they show."""
    parts: list[tuple[list[Column], list[int]]] = []
    used = 0
    for panel in panels:
        head = 2 + max(len(column.head) for column in panel)
        heights = [max(column.lines(row) for column in panel) for row in range(rows)]
        if parts and used + head + sum(heights) > LINES_A_FLOAT:
            yield parts
            parts, used = [], 0
        parts, used = [*parts, (panel, [])], used + head
        for row, height in enumerate(heights):
            if parts[-1][1] and used + height > LINES_A_FLOAT:
                yield parts
                parts, used = [(panel, [])], head
            parts[-1][1].append(row)
            used += height
    yield parts


def _tabular(columns: Sequence[Column], rows: Sequence[int]) -> str:
    def line(cells: Sequence[str]) -> str:
        # Not \\, which \raggedright takes for itself.
        return " & ".join(cells) + r" \tabularnewline"

    kinds = [
        f"p{{{c.wrapped_at}pt}}" if c.wrapped_at else "l" if c.is_text else "r" for c in columns
    ]
    lines = [rf"\begin{{tabular}}{{{''.join(kinds)}}}", r"\toprule"]
    if any(column.group for column in columns):
        above, rules = _group_heads(columns)
        lines += [line(above), rules]
    lines += [line([_stacked(c.head, "l" if c.is_text else "r") for c in columns]), r"\midrule"]
    lines += [line([_placed(column, row) for column in columns]) for row in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _group_heads(columns: Sequence[Column]) -> tuple[list[str], str]:
    cells, rules, start = [], [], 1
    for group, members in groupby(columns, lambda column: column.group):
        widths = [column.width for column in members]
        lines = _lines(group, (sum(widths) - 2 * PADDING) / CAPITAL)
        cells.append(rf"\multicolumn{{{len(widths)}}}{{c}}{{{_stacked(lines, 'c')}}}")
        rules += [rf"\cmidrule(lr){{{start}-{start + len(widths) - 1}}}"] if group else []
        start += len(widths)
    return cells, "".join(rules)


def _stacked(lines: Sequence[str], side: str) -> str:
    text = r"\\".join(map(_escaped, lines))
    return (
        rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}"
        if len(lines) > 1
        else text
    )


def _placed(column: Column, row: int) -> str:
    if not column.wrapped_at:
        return column.cells[row]
    # A model's name or a digest has no spaces to break at.
    breakable = re.sub(r"\\[a-z]+|[/@]|\\_|[0-9A-Za-z]{12}", _with_break, column.cells[row])
    return rf"\raggedright\hspace{{0pt}}{breakable}"


def _with_break(found: re.Match[str]) -> str:
    is_command = found[0][1:2].isalpha() and found[0].startswith("\\")
    return found[0] if is_command else rf"{found[0]}\allowbreak{{}}"
