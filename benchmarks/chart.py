"""Draws docs/speed.svg from the first table of docs/performance.md.

python benchmarks/chart.py
"""

import math
import re
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
ROW = re.compile(r"^\| (\w+) \|.*\| ([\d.]+)× \|.*\| ([\d.]+)× \|$", re.MULTILINE)
LEFT, TOP, PITCH, PER_DOUBLING = 220, 56, 22, 100
SERIES = {"one thread": "#1f5fa8", "two threads": "#e08a1e"}


def position(ratio):
    return LEFT + PER_DOUBLING * math.log2(ratio)


def text(x, y, words, anchor="start", colour="#222"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def main():
    section = (DOCS / "performance.md").read_text(encoding="utf-8").split("\n## ")[1]
    rows = sorted(((name, float(one), float(two)) for name, one, two in ROW.findall(section)), key=lambda row: -row[1])
    bottom = TOP + PITCH * len(rows)
    shapes = ['<rect width="100%" height="100%" fill="white"/>', text(10, 20, "Speed against the fastest peer")]
    for index, (label, colour) in enumerate(SERIES.items()):
        shapes.append(text(LEFT + 110 * index, 20, f"■ {label}", colour=colour))
    for ratio in (1, 2, 4, 8, 16):
        shapes.append(f'<path d="M{position(ratio):.0f} {TOP - 6}V{bottom}" stroke="#ccc"/>')
        shapes.append(text(position(ratio), TOP - 12, f"{ratio}×", "middle"))
    for index, (name, *ratios) in enumerate(rows):
        y = TOP + PITCH * index
        shapes.append(text(LEFT - 10, y + 13, name, "end"))
        for offset, (ratio, colour) in enumerate(zip(ratios, SERIES.values())):
            shapes.append(
                f'<path d="M{LEFT} {y + 5 + 8 * offset}H{position(ratio):.0f}" stroke="{colour}" stroke-width="7"/>'
            )
    size = f'viewBox="0 0 700 {bottom + 10}" width="700"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    (DOCS / "speed.svg").write_text("\n".join([head, *shapes, "</svg>\n"]), encoding="utf-8")


if __name__ == "__main__":
    main()
