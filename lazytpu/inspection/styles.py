"""What the notebook and terminal views share: colours, highlighting and the page's frame.

Users' text reaches a page only through `Markup.format`, and a terminal only as a `Text`'s content.
Neither reads it as markup.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from markupsafe import Markup, escape
from rich.text import Text

#: Mid-tones, which stand out from white and from black.
HUES = {
    "forward": "#3b82f6",
    "backward": "#e8790c",
    "optimizer": "#16a34a",
    "input": "#8b8f98",
    "type": "#0d9ba8",
    "call": "#a855f7",
    "bad": "#ef4444",
    "good": "#16a34a",
}
TERMINAL = {
    "forward": "bold blue",
    "backward": "bold yellow",
    "optimizer": "bold green",
    "comment": "dim",
    "type": "cyan",
    "call": "magenta",
    "keyword": "bold",
    "bad": "bold red",
    "good": "bold green",
}

_IR_TOKENS = re.compile(
    r"(?P<forward># -+ forward -+$)|(?P<backward># -+ backward -+$)"
    r"|(?P<optimizer># -+ optimizer -+$)|(?P<comment>#.*)|(?P<keyword>^ *(?:def|return)\b)"
    r"|(?P<type>(?<=: )\w+\[[\d, ]*\](?: @ \[[^]]*\])?)|(?P<call>(?<== )[\w.]+(?=\())"
)
_MLIR_TOKENS = re.compile(
    r"(?P<comment>loc\(.*)|(?P<type>tensor<[^ ]*>)|(?P<call>\b(?:stablehlo|chlo|sdy|func)\.\w+)"
)

_SHEET = Markup(
    """<style>
.lazytpu{font:13px/1.45 system-ui,sans-serif;--rule:rgba(128,128,128,.3);text-align:left}
.lazytpu header{display:flex;flex-wrap:wrap;gap:4px 14px;align-items:baseline;margin:4px 0 8px}
.lazytpu header b{font-size:15px}
.lazytpu .row{display:flex;flex-wrap:wrap;gap:10px;align-items:flex-start;margin-bottom:8px}
.lazytpu figure{margin:0;padding:6px 8px;border:1px solid var(--rule);border-radius:8px;
 max-width:100%;overflow-x:auto;box-sizing:border-box}
.lazytpu figcaption{font-weight:600;opacity:.8}
.lazytpu figure svg{display:block;margin:auto;max-width:none;height:auto}
.lazytpu details{border-top:1px solid var(--rule);padding:5px 0}
.lazytpu summary{cursor:pointer;font-weight:600;display:list-item}
.lazytpu summary .comment{font-weight:400}
.lazytpu.lazytpu pre,.lazytpu.lazytpu code{font:12px/1.5 ui-monospace,Menlo,Consolas,monospace;
 color:inherit;background:none;padding:0}
.lazytpu.lazytpu pre{margin:6px 0;max-height:480px;overflow:auto;white-space:pre}
.lazytpu.lazytpu table{border-collapse:collapse;margin:4px 0;color:inherit;font-size:13px;
 table-layout:auto}
.lazytpu.lazytpu.lazytpu tr{background:none}
.lazytpu.lazytpu td,.lazytpu.lazytpu th{padding:3px 14px 3px 0;text-align:left;vertical-align:top;
 max-width:none;border:0}
.lazytpu.lazytpu .number{text-align:right;white-space:nowrap;font-variant-numeric:tabular-nums}
.lazytpu .bar{display:flex;height:10px;max-width:640px;margin:6px 0;border-radius:5px;
 overflow:hidden;background:var(--rule)}
.lazytpu .plot{position:relative;height:170px;max-width:640px;margin-top:8px;
 border-top:1px dashed var(--rule)}
.lazytpu .plot div{position:absolute;inset:0}
.lazytpu .comment{opacity:.68}
.lazytpu .keyword{font-weight:700}
"""
    + "".join(
        f".lazytpu .{name}{{color:{hue};color:color-mix(in srgb,{hue} 75%,currentColor)}}\n"
        for name, hue in HUES.items()
    )
    # Saved to a file there is no notebook to take a theme from, so follow the system's.
    + "@media (prefers-color-scheme:dark){html:has(>body>.lazytpu:only-child){color-scheme:dark}}\n"
    + "</style>"
)


def page(*parts: Markup) -> str:
    """A self-contained piece of HTML. It is ASCII, so that it reads the same in any encoding."""
    html = Markup('<div class="lazytpu">{}{}</div>').format(_SHEET, Markup().join(parts))
    return str(html).encode("ascii", "xmlcharrefreplace").decode()


def span(style: str, text: str) -> Markup:
    return Markup('<span class="{}">{}</span>').format(style, text)


def bar(shares: Iterable[tuple[float, str]]) -> Markup:
    """Stretches of colour side by side, each a share of the whole width."""
    piece = Markup('<div style="width:{:.2%};background:{}"></div>')
    pieces = Markup().join(piece.format(share, hue) for share, hue in shares)
    return Markup('<div class="bar">{}</div>').format(pieces)


def table(rows: Iterable[Sequence[str]], numbers: Sequence[int] = ()) -> Markup:
    """The columns at `numbers` are set to the right."""
    cells = {False: Markup("<td>{}</td>"), True: Markup('<td class="number">{}</td>')}
    lines = (
        Markup().join(cells[column in numbers].format(cell) for column, cell in enumerate(row))
        for row in rows
    )
    body = Markup().join(Markup("<tr>{}</tr>").format(line) for line in lines)
    return Markup("<table>{}</table>").format(body)


def _tokens(lines: Iterable[str], pattern: re.Pattern[str]) -> Iterator[tuple[str, str]]:
    for index, line in enumerate(lines):
        if index:
            yield "", "\n"
        done = 0
        for match in pattern.finditer(line):
            yield "", line[done : match.start()]
            yield match.lastgroup or "", match[0]
            done = match.end()
        yield "", line[done:]


def code_html(lines: Iterable[str], mlir: bool = False) -> Markup:
    pieces = (
        f'<span class="{style}">{escape(text)}</span>' if style else escape(text)
        for style, text in _tokens(lines, _MLIR_TOKENS if mlir else _IR_TOKENS)
    )
    return Markup(f"<pre>{''.join(pieces)}</pre>")


def code_text(lines: Iterable[str]) -> Text:
    pieces = ((text, TERMINAL.get(style, "")) for style, text in _tokens(lines, _IR_TOKENS))
    return Text.assemble(*pieces)
