"""A section's figures as an SVG bar chart, with the range of the rounds and the target on each bar."""

from html import escape

from .figures import Figure, Section

LABELS, BARS, VALUES, ROW, TOP = 290, 400, 110, 28, 56
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2430 } .title { font-size: 16px; font-weight: 600 }
.key { fill: #5b6270; font-size: 12px } .bar { fill: #5b7ff0 } .missed { fill: #e8964a }
line { stroke: #1f2430 } .target { stroke-width: 2.5 } .one { stroke: #8a91a0; stroke-dasharray: 3 3 }
"""


def chart(section: Section) -> str:
    figures = section.figures
    most = max(max(figure.value, figure.at_most or 0, *figure.rounds) for figure in figures)
    width, height = LABELS + BARS + VALUES, TOP + ROW * len(figures) + 8

    def x(value: float) -> str:
        return f"{LABELS + BARS * value / most:.0f}"

    def row(top: int, figure: Figure) -> list[str]:
        kind, length, middle = "missed" if figure.is_missed() else "bar", BARS * figure.value / most, top + 9
        marks = [
            f'<text x="{LABELS - 10}" y="{top + 14}" text-anchor="end">{escape(figure.name)}</text>',
            f'<rect class="{kind}" x="{LABELS}" y="{top}" width="{length:.0f}" height="18" rx="2"/>',
            f'<text x="{LABELS + BARS + 12}" y="{top + 14}">{escape(figure.amount())}</text>',
        ]
        if figure.rounds:
            low, high = x(min(figure.rounds)), x(max(figure.rounds))
            marks.append(f'<line x1="{low}" x2="{high}" y1="{middle}" y2="{middle}"/>')
        if figure.at_most:
            at = x(figure.at_most)
            marks.append(f'<line class="target" x1="{at}" x2="{at}" y1="{top - 2}" y2="{top + 20}"/>')
        return marks

    key = "Bar: median. Thin line: range of the rounds."
    key += " Thick mark: target. Dashed: nginx." if any(figure.at_most for figure in figures) else ""
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">',
        f'<style>{STYLE}</style><rect width="100%" height="100%" fill="#fff"/>',
        f'<text class="title" x="12" y="22">{escape(section.title)}</text><text class="key" x="12" y="41">{key}</text>',
        *(mark for place, figure in enumerate(figures) for mark in row(TOP + ROW * place, figure)),
    ]
    if figures[0].unit == "x":
        lines.append(f'<line class="one" x1="{x(1)}" x2="{x(1)}" y1="{TOP - 6}" y2="{height - 8}"/>')
    return "\n".join([*lines, "</svg>", ""])
