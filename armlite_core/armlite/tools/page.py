"""An explanation as one HTML page. It has no script and fetches nothing, and every name in it is escaped."""

from __future__ import annotations

import html
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import resources

from armlite import _text
from armlite.errors import printable
from armlite.runtime.reports.explanation import Entry, Explanation
from armlite.runtime.reports.profiling import Event, Profile

_ROW, _LANE, _WIDEST = 26, 16, 260
"""In pixels: the height of a row, as in page.css; the gap between two lanes of the graph; its greatest width."""
_COLOURS = ("#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#d55e00")
_REF_COLOUR = "#6b7280"
_SLOWEST = 10


def render(explanation: Explanation, title: str, profile: Profile | None = None) -> str:
    """The graph beside a row for each layer, coloured by backend. Layers that run as one are shown as a group.

    Given a profile of the same plan, each group has its time, and the slowest are listed on top.
    """
    colours = dict(zip(sorted(explanation.devices.keys() - {"ref"}), itertools.cycle(_COLOURS))) | {"ref": _REF_COLOUR}
    lanes = _lanes(explanation.layers)
    gap = min(_LANE, _WIDEST / (max(lanes, default=0) + 2))
    width = gap * (max(lanes, default=0) + 2)
    graph = "".join(_graph(explanation.layers, [gap * (lane + 1) for lane in lanes], colours))
    style = resources.files(__package__).joinpath("page.css").read_text()
    times = f" {_text.duration(profile.seconds)} a run." if profile else ""
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{_escape(title)}</title><style>{style}</style></head><body>
<h1>{_escape(title)}</h1>
<p>{_escape(explanation.summary())}.{times}</p>
{_slowest(explanation, profile) if profile else ""}
<pre>{html.escape(explanation.details())}</pre>
<div class="layers" style="padding-left:{width:.0f}px">
<svg width="{width:.0f}" height="{len(lanes) * _ROW}" role="img" aria-label="The graph of layers">{graph}</svg>
<table><thead><tr><th class="number">#</th><th>layer</th><th class="type">type</th><th class="output">output</th>
<th class="backend">backend</th>{'<th class="time">time</th>' * bool(profile)}<th>notes</th></tr></thead>
{"".join(_groups(explanation, colours, profile))}</table></div></body></html>
"""


def _lanes(entries: Sequence[Entry]) -> list[int]:
    """A column for each layer, which stays its own until the last layer that reads it."""
    last_reader = {source: index for index, entry in enumerate(entries) for source in entry.reads}
    lanes: list[int] = []
    busy_until: list[int] = []
    for index in range(len(entries)):
        lane = next((lane for lane, until in enumerate(busy_until) if until <= index), len(busy_until))
        busy_until[lane : lane + 1] = [last_reader.get(index, index)]
        lanes.append(lane)
    return lanes


def _graph(entries: Sequence[Entry], across: Sequence[float], colours: dict[str, str]) -> Iterator[str]:
    def down(index: int) -> float:
        return (index + 0.5) * _ROW

    for index, entry in enumerate(entries):
        for source in entry.reads:
            x, bend = across[source], down(index - 1)
            middle = bend + _ROW / 2
            curve = f"C{x:.1f} {middle} {across[index]:.1f} {middle} {across[index]:.1f} {down(index)}"
            crossing = ' class="crossing"' * (entries[source].placement.backend != entry.placement.backend)
            yield f'<path{crossing} d="M{x:.1f} {down(source)}V{bend}{curve}"/>'
    for index, entry in enumerate(entries):
        yield f'<circle cx="{across[index]:.1f}" cy="{down(index)}" r="5.5" fill="{colours[entry.placement.backend]}"/>'


def _slowest(explanation: Explanation, profile: Profile) -> str:
    members: dict[int | None, list[int]] = {}
    for index, entry in enumerate(explanation.layers):
        members.setdefault(entry.group, []).append(index)
    total = sum(event.seconds for event in profile.events) or 1.0
    rows = []
    ranked = sorted(enumerate(profile.events), key=lambda item: -item[1].seconds)
    for group, event in ranked[:_SLOWEST]:
        entries = sorted((explanation.layers[index] for index in members.get(group, [])), key=lambda e: -e.macs)
        name = entries[0].placement.layer if entries else event.name  # that of the layer with the most work
        kinds = Counter(entry.label for entry in entries)
        made_of = " + ".join(f"{count} × " * (count > 1) + kind for kind, count in kinds.items()) or event.type
        rows.append(
            f"<tr>{_cell(_spans(members.get(group, [])))}{_cell(_text.short(name), name)}{_cell(made_of)}"
            f"{_cell(event.backend)}{_time(event, ranked[0][1].seconds)}"
            f'<td class="number">{event.seconds / total:.1%}</td>{_cell(event.kernel)}</tr>\n'
        )
    return f"""<table class="slowest"><thead><tr><th class="type">slowest</th><th>main layer</th><th>made of</th>
<th class="backend">backend</th><th class="time">time</th><th class="number">share</th><th>kernel</th></tr></thead>
<tbody>{"".join(rows)}</tbody></table>"""


def _spans(indices: Sequence[int]) -> str:
    """Row numbers, as in "#0 to 3, #7"."""
    spans = [[index for _, index in span] for _, span in itertools.groupby(enumerate(indices), lambda p: p[1] - p[0])]
    return ", ".join(f"#{span[0]}" + f" to {span[-1]}" * (len(span) > 1) for span in spans)


def _groups(explanation: Explanation, colours: dict[str, str], profile: Profile | None) -> Iterator[str]:
    """A table body for each stretch of rows that run as one, with one time across them all."""
    leaders = explanation.leaders()
    sizes = Counter(leaders)
    slowest = max((event.seconds for event in profile.events), default=0) if profile else 0
    for leader, stretch in itertools.groupby(range(len(leaders)), leaders.__getitem__):
        indices, first = list(stretch), explanation.layers[leader]
        time = f'<td rowspan="{len(indices)}"></td>' if profile else ""
        if profile and first.group is not None and not first.placement.within:
            remark = f" for all {sizes[leader]}" * (sizes[leader] > 1)
            time = _time(profile.events[first.group], slowest, len(indices), remark)
        rows = [_row(n, explanation.layers[n], leader, colours, time * (n == indices[0])) for n in indices]
        yield f'<tbody class="{"fused" if sizes[leader] > 1 else "alone"}">{"".join(rows)}</tbody>'


def _row(index: int, entry: Entry, leader: int, colours: dict[str, str], time: str) -> str:
    record = entry.placement
    notes = [f"not on {backend}: {reason}" for backend, reason in record.refusals.items()]
    notes += [entry.kernel if leader == index else f"fused with #{leader}"]
    notes += [f"folded in: {', '.join(record.origins)}"] if record.origins else []
    name = "\N{RIGHTWARDS ARROW} " * len(record.within) + _text.short(record.layer)
    return (
        f'<tr><td class="number">{index}</td>{_cell(name, record.layer)}{_cell(entry.label)}{_cell(entry.output)}'
        f'<td><span style="background:{colours[record.backend]}">{_escape(record.backend)}</span></td>'
        f"{time}{_cell('; '.join(filter(None, notes)))}</tr>\n"
    )


def _time(event: Event, slowest: float, rows: int = 1, remark: str = "") -> str:
    heat = event.seconds / slowest if slowest else 0
    return f'<td class="time" rowspan="{rows}" style="--heat:{heat:.3f}">{_text.duration(event.seconds)}{remark}</td>'


def _cell(text: str, in_full: str | None = None) -> str:
    return f'<td title="{_escape(in_full or text)}">{_escape(text)}</td>'


def _escape(text: str) -> str:
    return html.escape(printable(text))
