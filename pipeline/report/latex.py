"""A table in LaTeX, laid out to fit a two-column article. It needs only the package booktabs.

The layout goes by counts of characters and lines. A table that is too wide is cut into panels, one
above the other, and one that is too long goes on in further floats.
"""

import math
import re
import textwrap
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from logitbank.pipeline.report.table import Cell, Spread, Table, shown

# In characters at \footnotesize: a column and a page of the class `article`, and between cells.
COLUMN_WIDTH, PAGE_WIDTH, GAP = 48, 100, 2
# No heading, and no cell of text, is wrapped to fewer characters.
NARROWEST_HEADING, NARROWEST_TEXT = 11, 18
LINES_A_FLOAT = 38
# A character beyond the Latin alphabets may be shown by its code, which is this much wider.
LAST_LATIN, CODE_WIDTH = "\u017f", 5
# These are set as mathematics, which every TeX has the fonts for.
SYMBOLS = {
    "αβγδεζηθικλμνξπρστυφχψω": "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda "
    "mu nu xi pi rho sigma tau upsilon phi chi psi omega",
    "ΓΔΘΛΞΠΣΥΦΨΩ": "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega",
    "±×≥≤≈≠≡∞∆": "pm times geq leq approx neq equiv infty Delta",
    "→←↔↑↓⇒†": "rightarrow leftarrow leftrightarrow uparrow downarrow Rightarrow dagger",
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
# TeX itself measures each panel, and scales down one that is too wide. Without graphicx, only
# pdfLaTeX can, by a matrix in the PDF whose scale is the ratio of the widths.
FIT = (
    r"\def\shrunk{\edef\by{\csname strip@pt\endcsname\dimexpr1pt*\linewidth/\wd0\relax}"
    r"\ht0=\by\ht0\dp0=\by\dp0\wd0=0pt\hbox to\linewidth{"
    r"\pdfliteral{q \by\space0 0 \by\space0 0 cm}\box0\pdfliteral{Q}\hss}}"
    r"\ifnum0\ifdefined\pdfoutput\the\pdfoutput\fi=0 \def\shrunk{\box0}\fi"
    r"\ifdefined\resizebox\def\shrunk{\resizebox{\linewidth}{!}{\box0}}\fi"
    r"\def\fit#1{\sbox0{#1}\ifdim\wd0>\linewidth\shrunk\else\box0\fi}"
)


@dataclass(frozen=True)
class Column:
    group: str
    side: str  # "l" or "r"
    heading: list[str]  # its lines, in LaTeX
    cells: list[list[str]]  # the lines of each, in LaTeX
    width: int  # in characters, with the gap


# Some columns, and those of their rows that are in one float.
Panel = tuple[list[Column], list[int]]


def latex(table: Table) -> str:
    panels = list(_panels(list(_columns(table, _text_width(table)))))
    kind = "table" if max(map(_total_width, panels)) <= COLUMN_WIDTH else "table*"
    floats = []
    for n, parts in enumerate(_floats(panels, len(table.rows))):
        caption = f"{table.heading} {table.caption}{_legend(table)}"
        caption = f"{table.heading} Continued." if n else caption
        label = re.sub(r"[^\w+-]", "-", table.name, flags=re.ASCII) + (f"-{n + 1}" if n else "")
        tabulars = [_tabular(*part, table.rules) for part in parts]
        lines = [
            rf"\caption{{{_escaped(caption)}}}\label{{tab:{label}}}",
            rf"\smallskip\footnotesize\setlength{{\tabcolsep}}{{4pt}}{FIT}",
            "\n\\par\\medskip\n".join(rf"\leavevmode\fit{{{tabular}}}" for tabular in tabulars),
        ]
        lines = [rf"\begin{{{kind}}}[tp]\centering", *_stand_ins("".join(lines)), *lines]
        floats.append("\n".join([*lines, rf"\end{{{kind}}}", ""]))
    return "\n".join(floats)


def _legend(table: Table) -> str:
    shares = [n for n, name in enumerate(table.header) if name not in table.not_shares]
    has_shares = any(isinstance(row[n], float | Spread) for row in table.rows for n in shares)
    bold = " The best is in bold." if table.best_cells() else ""
    return f" Scores are in per cent.{bold}" if has_shares else ""


def _text_width(table: Table) -> int:
    """The longest line that a cell may have, so that the table fits the page if it can."""
    natural = [column.width - GAP for column in _columns(table, PAGE_WIDTH)]
    for limit in range(PAGE_WIDTH, NARROWEST_TEXT, -1):
        if sum(min(width, limit) + GAP for width in natural) <= PAGE_WIDTH:
            return limit
    return NARROWEST_TEXT


def _columns(table: Table, text_width: int) -> Iterator[Column]:
    best, groups = table.best_cells(), table.groups or [""] * len(table.header)
    for n, (name, group) in enumerate(zip(table.header, groups, strict=True)):
        is_share = name not in table.not_shares
        texts = [_wrapped(_text(row[n], is_share), text_width) for row in table.rows]
        width = max((_width(line) for lines in texts for line in lines), default=0)
        heading = _wrapped(name.removeprefix(f"{group}: "), max(NARROWEST_HEADING, width))
        cells = [
            [_styled(line, row[n], (m, n) in best) for line in lines]
            for m, (row, lines) in enumerate(zip(table.rows, texts, strict=True))
        ]
        width = max(width, *map(_width, heading)) + GAP
        side = "l" if table.is_text[n] else "r"
        yield Column(group, side, list(map(_escaped, heading)), cells, width)


def _text(cell: Cell, is_share: bool) -> str:
    if isinstance(cell, Spread):
        parts = _text(cell.mean, is_share), _text(cell.deviation, is_share)
        return "±".join(filter(None, parts))
    if isinstance(cell, float) and not math.isnan(cell):
        return (f"{100 * cell:z.1f}" if is_share else f"{cell:z.3f}").replace("-", "−")
    return f"{cell:,}" if type(cell) is int else shown(cell)


def _styled(text: str, cell: Cell, is_best: bool) -> str:
    """A line of a cell in LaTeX. The best mean is bold, and a deviation is small."""
    if not isinstance(cell, Spread):
        return _escaped(text)
    mean, _, deviation = text.partition("±")
    mean = rf"\textbf{{{_escaped(mean)}}}" if is_best else _escaped(mean)
    return rf"{mean}{{\tiny\,$\pm${deviation}}}" if deviation else mean


def _width(text: str) -> int:
    return sum(CODE_WIDTH if c > LAST_LATIN and ord(c) not in ESCAPES else 1 for c in text)


def _total_width(columns: Sequence[Column]) -> int:
    return sum(column.width for column in columns)


def _wrapped(text: str, width: int) -> list[str]:
    text = unicodedata.normalize("NFC", shown(text))
    return textwrap.wrap(text, max(1, width * len(text) // _width(text))) if text else [""]


def _panels(columns: Sequence[Column]) -> Iterator[list[Column]]:
    """The columns in runs that fit the page, each after the first column. Groups stay whole."""
    first, *others = columns
    panel = [first]
    for group, grouped in groupby(others, lambda column: column.group):
        members = list(grouped)
        is_whole = group and _total_width([first, *members]) <= PAGE_WIDTH
        for piece in [members] if is_whole else ([column] for column in members):
            if len(panel) > 1 and _total_width([*panel, *piece]) > PAGE_WIDTH:
                yield panel
                panel = [first]
            panel += piece
    yield panel


def _floats(panels: list[list[Column]], rows: int) -> Iterator[list[Panel]]:
    """Each float's panels, with the rows that they show."""
    parts: list[Panel] = []
    used = 0
    for panel in panels:
        heading = 2 + max(len(column.heading) for column in panel)
        heights = [max(len(column.cells[row]) for column in panel) for row in range(rows)]
        if parts and used + heading + sum(heights) > LINES_A_FLOAT:
            yield parts
            parts, used = [], 0
        parts, used = [*parts, (panel, [])], used + heading
        for row, height in enumerate(heights):
            if parts[-1][1] and used + height > LINES_A_FLOAT:
                yield parts
                parts, used = [(panel, [])], heading
            parts[-1][1].append(row)
            used += height
    yield parts


def _tabular(columns: Sequence[Column], rows: Sequence[int], rules: Collection[int]) -> str:
    lines = [rf"\begin{{tabular}}{{{''.join(column.side for column in columns)}}}", r"\toprule"]
    if any(column.group for column in columns):
        lines += _group_headings(columns)
    lines += [_row([_stacked(c.heading, c.side, "b") for c in columns]), r"\midrule"]
    for row in rows:
        lines += [r"\midrule"] if row in rules and row != rows[0] else []
        lines.append(_row([_stacked(c.cells[row], c.side, "t") for c in columns]))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _group_headings(columns: Sequence[Column]) -> list[str]:
    """The row of the groups' names, and the rules under them."""
    cells, rules, start = [], [], 1
    for group, grouped in groupby(columns, lambda column: column.group):
        members = list(grouped)
        lines = list(map(_escaped, _wrapped(group, _total_width(members) - GAP)))
        cells.append(rf"\multicolumn{{{len(members)}}}{{c}}{{{_stacked(lines, 'c', 'b')}}}")
        rules += [rf"\cmidrule(lr){{{start}-{start + len(members) - 1}}}"] if group else []
        start += len(members)
    return [_row(cells), "".join(rules)]


def _row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _stacked(lines: Sequence[str], side: str, anchor: str) -> str:
    if len(lines) == 1:
        return lines[0]
    text = r"\\".join(lines)
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}"


def _escaped(text: str) -> str:
    return unicodedata.normalize("NFC", shown(text)).translate(ESCAPES)


def _stand_ins(text: str) -> list[str]:
    """Lines after which any text compiles. A character that TeX cannot set is shown by its code."""
    characters = sorted(c for c in set(text) if not c.isascii())
    lines = [rf"\standin{{{character}}}{{{ord(character):04X}}}%" for character in characters]
    return [f"{STAND_INS}%", *lines] if lines else []
