"""What surrounds the report's content: its head, which forbids scripts and requests, and its style sheet."""

from psgpu.analysis.report.markup import Html
from psgpu.system.storage import Location

_TITLE = "<title>psgpu report</title>"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2328; background: #fff;
  max-width: 1160px; margin: 24px auto; padding: 0 16px }
h1 { font-size: 24px; margin: 0 0 4px }
h2 { font-size: 20px; margin: 32px 0 0; padding-top: 12px; border-top: 2px solid #1f2328 }
h3 { font-size: 16px; margin: 22px 0 4px }
h2, h3, p, bdi { overflow-wrap: anywhere }
h2 small { font-size: 15px; font-weight: 400; color: #59636e }
p { margin: 4px 0 }
code { font-size: 0.9em; white-space: nowrap }
.note { color: #59636e; font-size: 14px }
.A { color: #1a62d6 } .B { color: #b45c06 } .better { color: #1a7f37 } .worse { color: #cf222e }
.better, .worse { font-weight: 600 }

/* A shadow at the right edge shows that there is more. The white strip covers it once the table is scrolled there. */
.scroll { overflow-x: auto; background: linear-gradient(#fff, #fff) right / 16px 100% no-repeat local,
  linear-gradient(to left, #0003, #0000) right / 16px 100% no-repeat scroll }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
tr { border-bottom: 1px solid #d8dee4 }
th, td { padding: 3px 10px; text-align: right; white-space: nowrap }
th { font-weight: 600; vertical-align: bottom }
tr > :first-child { text-align: left; padding-left: 0 }
.named tr > :first-child { white-space: normal; position: sticky; left: 0; background: #fff; z-index: 1 }
.named td:first-child bdi { display: block; width: max-content; max-width: min(24em, 38vw); text-align: left }
.explained tr > :last-child { text-align: left; white-space: normal; padding-left: 20px }
.explained td:last-child { color: #59636e }

.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(270px, 1fr)); gap: 8px; align-items: start }
svg { width: 100%; height: auto }
.bar { position: relative; width: clamp(80px, 26vw, 320px); height: 14px }
.bar i { position: absolute; height: 100%; min-width: 1px; print-color-adjust: exact }
.bar .clear { background: #79aefc } .bar .unclear { background: #c8d1da }
.bar .interval { top: 6px; height: 2px; background: #1f2328 }

@media (max-width: 640px) {
  th, td { padding: 3px 6px }
  th { white-space: normal }
  /* The last cell of a row gets a line of its own. */
  .explained, .explained tbody { display: block }
  .explained tr { display: flex; flex-wrap: wrap; justify-content: flex-end; padding: 3px 0 }
  .explained tr > * { padding: 0 0 0 8px; min-width: 4.6em }
  .explained tr > :first-child { flex: 1; padding: 0; font-weight: 600 }
  .explained tr > :last-child { width: 100%; padding: 0; font-size: 13px }
  .explained th:last-child { display: none }
}
"""


def whole_page(content: Html) -> str:
    return f"""<!doctype html><html lang="en"><meta charset="utf-8">{_TITLE}
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>{_STYLE}</style>
<h1>psgpu report</h1>
{content}
</html>
"""


def is_report(path: Location) -> bool:
    with path.open() as file:
        return _TITLE.encode() in file.read(200)
