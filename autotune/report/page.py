"""The HTML around the report: its frame, its style, and the markup for text and times from a log."""

import html
from collections.abc import Iterable, Sequence

from tilesched.autotune.log import Record
from tilesched.autotune.report.charts import duration

_STYLE = """
:root { color-scheme: light dark; --paper: #fff; --panel: #f4f6f8; --line: #dde2e7; --ink: #1c2329; --faint: #59646f;
  --trial: #2b6cc4; --best: #12805c; --finalist: #c26a00; --failure: #c62f3b }
@media (prefers-color-scheme: dark) {
  :root { --paper: #14181d; --panel: #1e242b; --line: #323b45; --ink: #e3e8ed; --faint: #9ba7b3;
    --trial: #6fa9f5; --best: #45c79a; --finalist: #f2ad4b; --failure: #ff7f87 }
}
body { max-width: 66rem; margin: 0 auto; padding: 1.5rem 1rem 4rem; background: var(--paper); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 1.7rem }
h2 { margin: 0; font-size: 1.25rem }
h3 { margin: 1.3rem 0 .3rem; font-size: 1rem }
p { margin: .4rem 0 }
a { color: var(--trial); text-decoration: none }
a:hover { text-decoration: underline }
h2 a { float: right; font-size: .85rem; font-weight: 400 }
section { margin-top: 2.5rem; padding-top: 1.2rem; border-top: 2px solid var(--line) }
small, figcaption, .note { color: var(--faint); font-size: .87rem; font-weight: 400 }
td small { display: block }
.failed { color: var(--failure) }
.predicted, .absent { color: var(--faint); font-style: italic }
table { width: 100%; margin: 1rem 0; border-collapse: collapse; font-variant-numeric: tabular-nums }
h3 + table { margin-top: 0 }
th, td { padding: .45rem 1.2rem .45rem 0; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top }
th { color: var(--faint); font-size: .87rem; font-weight: 600; white-space: nowrap }
td { overflow-wrap: break-word; max-width: 14rem }
td.wide { width: 100%; max-width: none; overflow-wrap: anywhere }
td span, .number { white-space: nowrap }
.number { text-align: right }
.summary td.wide { width: 45% }
body > h2, .shares { margin-top: 2rem }
.shares td:not(.wide) small { white-space: nowrap }
.bar { display: flex; align-items: center; gap: .5rem }
.bar b { flex: none; width: 3.9em; text-align: right }
.bar > i { flex: 1; min-width: min(8vw, 7rem); height: .6rem; background: var(--line) }
.bar i i { display: block; height: 100%; background: var(--trial) }
.number + .gauge .bar i i { background: var(--best) }
td span.choice { display: inline-block; margin: 0 .3rem .25rem 0; padding: 0 .45rem; border-radius: 4px;
  background: var(--panel); color: var(--faint); font-size: .87rem; white-space: normal }
.choice b { color: var(--ink); font-weight: 600 }
td span.choice.differs { box-shadow: inset 0 0 0 1px var(--finalist) }
summary { width: fit-content; color: var(--trial); font-size: .87rem; cursor: pointer }
pre { margin: .4rem 0; padding: .7rem; border-radius: 6px; background: var(--panel); white-space: pre-wrap;
  font: .8rem/1.5 ui-monospace, monospace }
.charts { display: grid; grid-template-columns: 1fr 1fr; gap: 0 2.5rem }
figure { margin: 0 }
figure > svg { display: block; width: 100%; max-width: 32rem }
.keys { display: flex; flex-wrap: wrap; gap: 0 1rem }
.keys svg { width: 16px; height: 12px; margin-right: .3rem }
text { fill: var(--faint); font-size: 11px }
.middle { text-anchor: middle }
.end { text-anchor: end }
path { fill: none }
.grid { stroke: var(--line); stroke-width: .7 }
.axis { stroke: var(--faint) }
.band { fill: var(--panel) }
.trial { stroke: var(--trial); stroke-width: 5; stroke-linecap: round; opacity: .75 }
.best { stroke: var(--best); stroke-width: 2 }
.finalist { fill: var(--finalist); stroke: var(--paper); stroke-width: .7 }
.failure { stroke: var(--failure); stroke-width: 1.5 }
.beyond { stroke: var(--trial); stroke-width: 1.2 }
.diagonal { stroke: var(--faint); stroke-dasharray: 4 3 }
@media (max-width: 46rem) {
  .charts { grid-template-columns: 1fr }
  text { font-size: 13px }
  h2 small { display: block }
}
@media (max-width: 58rem) {
  thead { display: none }
  table, tbody { display: block }
  tr { display: flex; flex-wrap: wrap; gap: .2rem 1.2rem; padding: .6rem 0; border-bottom: 1px solid var(--line) }
  td, td.number { max-width: 100%; padding: 0; border: 0; text-align: left; overflow-wrap: anywhere }
  td.wide, .summary td.wide { width: 100% }
  td.gauge { flex: 1 0 7.5rem }
  .shares td:nth-child(3) { min-width: 2.8rem }
  .shares td:nth-child(4), .shares td:nth-child(6) { width: 8.5rem }
  .shares td:nth-child(2) { flex-basis: 6rem }
  .bar b { text-align: left }
  td:empty { display: none }
  td:not(.wide)::before { content: attr(data-label); display: block; color: var(--faint); font-size: .75rem }
}
"""


def text(value: object, most: int = 200) -> str:
    """Markup that shows `value`. What cannot be printed, or would reorder its neighbours, is spelled as in Python."""
    whole = str(value)
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in whole[:most])
    return html.escape(shown) + ("…" if len(whole) > most else "")


def counted(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}" if count == 1 else f"{count:,.10g} {noun}s"


def predicted(record: Record) -> str:
    if not record.predicted_seconds:
        return ""
    return f'<span class="predicted">predicted {duration(record.predicted_seconds, 3)}</span>'


def measured(record: Record) -> str:
    if not record.seconds:
        return "<span>not measured</span>"
    return f"<b>{duration(record.seconds)}</b><small>{'finalist' if record.final else 'single trial'}</small>"


def table(columns: dict[str, str], rows: Iterable[Sequence[str]], kind: str = "") -> str:
    """`columns` has the class of each heading. The cells are markup."""
    head = "".join(f'<th class="{style}">{heading}</th>' for heading, style in columns.items())
    starts = [f'<td class="{style}" data-label="{heading}">' for heading, style in columns.items()]
    body = ("".join(f"{start}{cell}</td>" for start, cell in zip(starts, row, strict=True)) for row in rows)
    lines = "".join(f"<tr>{row}</tr>\n" for row in body)
    return f'<table class="{kind}"><thead><tr>{head}</tr></thead><tbody>\n{lines}</tbody></table>'


def details(summary: str, code: str) -> str:
    return f"<details><summary>{summary}</summary><pre>{text(code, 8000)}</pre></details>"


def note(markup: str) -> str:
    return f'<p class="note">{markup}</p>'


def page(title: str, parts: Iterable[str]) -> str:
    body = "\n".join(parts)
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">\n"""
        f'<title>{title}</title>\n<style>{_STYLE}</style></head>\n<body><h1 id="top">{title}</h1>\n{body}\n'
        "</body></html>\n"
    )
