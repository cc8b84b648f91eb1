"""Building blocks of the self-contained HTML reports. All text is escaped here."""

import base64
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vmffl.files.writing import write_text

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; max-width: 1100px; margin: 2em auto;
       padding: 0 1em; background: #fff; }
h2 { border-bottom: 1px solid #d5dae3; margin-top: 1.8em; }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums; }
th, td { padding: .3em .9em; border-bottom: 1px solid #e4e8ef; text-align: right; }
th:first-child, td:first-child { text-align: left; }
.plot { width: 520px; max-width: 100%; }
.note { background: #fff6dd; border-left: 4px solid #e0a800; padding: .5em 1em; }
figure { display: inline-block; margin: 0 14px 14px 0; vertical-align: top; }
figure img { width: 96px; margin-right: 4px; border-radius: 3px; }
figcaption { font-size: 12px; width: 0; min-width: max(100%, 100px); overflow-wrap: anywhere; }
pre { background: #f4f6f9; padding: 1em; overflow-x: auto; }
"""


class Page:
    """An HTML page that is built from top to bottom, and needs no other file."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._parts: list[str] = []
        self.add("h1", title)

    def add(self, tag: str, text: str) -> None:
        """Add text in an element such as `h2` or `p`."""
        self._parts.append(f"<{tag}>{escape(text)}</{tag}>")

    def note(self, text: str) -> None:
        """Add a highlighted paragraph."""
        self._parts.append(f'<p class="note">{escape(text)}</p>')

    def table(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Add a table."""
        head = _table_row("th", header)
        body = "".join(_table_row("td", row) for row in rows)
        self._parts.append(f"<table>{head}{body}</table>")

    @contextmanager
    def plot(self, title: str, x_label: str, y_label: str) -> Iterator[Axes]:
        """Yield axes to draw on, then add them as SVG, with a legend if anything has a label."""
        figure = Figure(figsize=(5.6, 3.8), layout="constrained")
        axes = figure.subplots()
        axes.set(title=title, xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        yield axes
        labelled, _ = axes.get_legend_handles_labels()
        if labelled:
            axes.legend(frameon=False)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        self._parts.append(_image(svg.getvalue(), "svg+xml", title, "plot"))

    def images(self, pngs: Sequence[bytes], caption: Sequence[str]) -> None:
        """Add PNG images side by side, above the lines of a caption."""
        tags = "".join(_image(png, "png", "face") for png in pngs)
        lines = "<br>".join(map(escape, caption))
        self._parts.append(f"<figure>{tags}<figcaption>{lines}</figcaption></figure>")

    def save(self, path: Path) -> None:
        """Write the page."""
        head = (
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{escape(self._title)}</title><style>{_STYLE}</style>"
        )
        body = "\n".join(self._parts)
        document = f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'
        write_text(path, document)


def _image(data: bytes, subtype: str, description: str, css_class: str = "") -> str:
    source = f"data:image/{subtype};base64,{base64.b64encode(data).decode()}"
    return f'<img class="{css_class}" alt="{escape(description)}" src="{source}">'


def _table_row(cell_tag: str, row: Sequence[object]) -> str:
    cells = "".join(f"<{cell_tag}>{escape(str(cell))}</{cell_tag}>" for cell in row)
    return f"<tr>{cells}</tr>"
