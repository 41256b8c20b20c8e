"""A self-contained HTML document with embedded images, which opens offline."""

import io
import warnings
from base64 import b64encode
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from html import escape
from pathlib import Path

from matplotlib import style
from matplotlib.figure import Figure

from blepos.errors import InputError
from blepos.storage.files import check_overwrite_allowed, write_atomically

WIDTH_IN = 4.0  # text is 11 pixels high on a phone; two figures fit across a desktop screen
WIDE_WIDTH_IN = 10.0  # for the map of a wide site, which scrolls horizontally on a phone
BLUE, RED, GREY = "#0072b2", "#d62728", "#666666"

_DPI = 180
_HTML_PREFIX = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="blepos">\n'
_CSS = """
body { font: 16px/1.45 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 1010px; margin: 1.2em auto; padding: 0 1em; overflow-wrap: break-word }
h1 { font-size: clamp(20px, 4vw, 28px); line-height: 1.25 }
h2 { margin-top: 1.6em; border-bottom: 1px solid #ccc }
p { max-width: 48em }
p.verdict { font-size: 18px; border-left: 4px solid #0072b2; padding-left: .7em }
nav { display: flex; flex-wrap: wrap; gap: .5em 1.2em; margin: 1em 0 }
figure { display: inline-block; vertical-align: top; width: 490px; max-width: 100%; margin: .6em 0 }
figure.long { width: 100% }
figure.long img { min-width: 860px }
figcaption { font-weight: 600; font-size: 14px; padding: 0 1em .3em 0 }
img { display: block; width: 100%; height: auto; mix-blend-mode: multiply }
summary { cursor: pointer; font-weight: 600; font-size: 18px; padding: .4em 0 }
div { overflow-x: auto; margin-bottom: 1em;  /* a shadow shows that there is more to the right */
      background: linear-gradient(#fff, #fff) right / 14px 100% no-repeat local,
                  linear-gradient(to left, #bbb, #fff) right / 14px 100% no-repeat scroll }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: .3em .5em; text-align: right; border-bottom: 1px solid #e4e4e4 }
th { vertical-align: bottom }
td { white-space: nowrap }
th:first-child, td:first-child { text-align: left; position: sticky; left: 0; background: #fff }
td:first-child { white-space: normal; max-width: 40vw }
dl { display: grid; grid-template-columns: max-content minmax(0, 1fr); gap: .2em 1em }
dt { font-weight: 600 }
dd { margin: 0 }
"""
_MATPLOTLIB_STYLE = {
    "text.parse_math": False,  # a $ in a name is literal
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "savefig.bbox": "tight",  # the layout can push a map's labels out of the figure
    "savefig.pad_inches": 0.05,
    "figure.constrained_layout.use": True,
}


class Document:
    """An HTML builder. All text arguments are escaped."""

    def __init__(self) -> None:
        self._conclusions: list[str] = []
        self._body: list[str] = []
        self._links: list[str] = []

    def add_conclusion(self, text: str) -> None:
        """Add `text` to the summary at the top of the document."""
        self._conclusions.append(f'<p class="verdict">{escape(text)}</p>')

    def add_section(self, title: str) -> None:
        id = f"section-{len(self._links)}"
        self._links.append(f'<a href="#{id}">{escape(title)}</a>')
        self._body.append(f'<h2 id="{id}">{escape(title)}</h2>')

    def add_paragraph(self, text: str) -> None:
        self._body.append(_render_element("p", text))

    def add_definitions(self, definitions: Mapping[str, str]) -> None:
        pairs = (
            _render_element("dt", term) + _render_element("dd", text)
            for term, text in definitions.items()
        )
        self._body.append(f"<dl>{''.join(pairs)}</dl>")

    def add_table(self, rows: list[list[str]]) -> None:
        """Add a table whose header is the first of `rows`."""
        lines = (
            "<tr>"
            f"{''.join(_render_element('td' if row_index else 'th', cell) for cell in row)}</tr>"
            for row_index, row in enumerate(rows)
        )
        self._body.append(f"<div><table>{''.join(lines)}</table></div>")

    def add_figure(self, caption: str, figure: Figure) -> None:
        figure.savefig(png := io.BytesIO(), format="png", dpi=_DPI)
        class_attribute = ' class="long"' * bool(figure.get_figwidth() > WIDTH_IN)
        self._body.append(
            f"<figure{class_attribute}>{_render_element('figcaption', caption)}<div><img "
            f'alt="{escape(caption)}" '
            f'src="data:image/png;base64,{b64encode(png.getvalue()).decode()}"></div></figure>'
        )

    @contextmanager
    def add_collapsible(self, title: str, expanded: bool) -> Iterator[None]:
        self._body.append(f"<details{' open' * expanded}>{_render_element('summary', title)}")
        yield
        self._body.append("</details>")

    def render_html(self, title: str) -> str:
        head = [
            '<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<link rel="icon" href="data:,">',
            _render_element("title", title),
            f"<style>{_CSS}</style>",
            _render_element("h1", title),
            *self._conclusions,
            f"<nav>{' '.join(self._links)}</nav>",
        ]
        return _HTML_PREFIX + "\n".join([*head, *self._body, "</html>\n"])


def resolve_report_path(output_directory: Path) -> Path:
    """Return the report's path in `output_directory`, or raise InputError if it is unusable.

    Call this before a long run, so that an invalid path fails early.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"{output_directory}: not a folder; give --report a folder's name")
    check_overwrite_allowed(
        path := output_directory / "index.html", _HTML_PREFIX.encode(), "a report"
    )
    return path


@contextmanager
def write_document(output_directory: Path, title: str) -> Iterator[Document]:
    """Yield a `Document`, and write it to `output_directory` on exit.

    Figures created inside the block use the report's style, regardless of the user's matplotlibrc.
    """
    path = resolve_report_path(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    with (
        write_atomically(path) as file,
        style.context(["default", _MATPLOTLIB_STYLE]),
        warnings.catch_warnings(),
    ):
        # The font lacks some scripts, but every name also appears in the HTML text.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield (document := Document())
        file.write(document.render_html(title).encode(errors="replace"))


def abbreviate_name(name: str) -> str:
    """Return `name` shortened to at most 24 characters, to fit in a figure."""
    return name if len(name) <= 24 else f"{name[:11]}…{name[-12:]}"


def _render_element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"
