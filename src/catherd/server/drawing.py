"""The geometry of the console's pictures. The templates turn it into SVG."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

from catherd.server.pages import span

BOX, HEIGHT, GAP, ROW, MARGIN = 156, 42, 28, 84, 8
CHART = 360, 110


@dataclass
class Drawing:
    width: float
    height: float
    boxes: list[tuple[Any, float, float]]  # each node, with its top left corner
    arrows: list[tuple[str, str, float, float]]  # each path, with its label and the label's place


def lay_out(nodes: Sequence[Hashable], edges: Sequence[tuple[Hashable, str, Hashable]]) -> Drawing:
    """In rows, with every arrow but those that close a cycle pointing down. A long arrow has a lane of its own."""
    row = _rows(nodes, edges)
    routes, above = [], dict[Hashable, list[Hashable]]()
    for number, (start, label, end) in enumerate(edges):
        top, bottom = sorted((start, end), key=row.__getitem__)
        lanes = {(number, at): at for at in range(row[top] + 1, row[bottom])}
        row |= lanes.items()
        for upper, lower in pairwise(stops := [top, *lanes, bottom]):
            above.setdefault(lower, []).append(upper)
        routes.append((stops if top == start else stops[::-1], label))
    real, x = set(nodes), dict[Hashable, float]()
    for at in range(max(row.values(), default=0) + 1):
        wanted = {n: fmean([x[u] for u in above.get(n, ()) if u in x] or [0]) for n in row if row[n] == at}
        edge = -1e9
        for node in sorted(wanted, key=wanted.__getitem__):
            half = (BOX if node in real else 24) / 2
            x[node] = max(wanted[node], edge + GAP + half)
            edge = x[node] + half
        shift = fmean([x[node] - wanted[node] for node in wanted] or [0])
        x |= {node: x[node] - shift for node in wanted}
    left = min(x.values(), default=0) - BOX / 2 - MARGIN
    arrows = []
    for stops, label in routes:
        sign = 1 if row[stops[0]] < row[stops[-1]] else -1
        centres = [(x[stop] - left, MARGIN + row[stop] * ROW + HEIGHT / 2) for stop in stops]
        legs = [(x1, y1 + sign * HEIGHT / 2, x2, y2 - sign * HEIGHT / 2) for (x1, y1), (x2, y2) in pairwise(centres)]
        path = " L".join(
            f"{x1:.0f},{y1:.0f} C{x1:.0f},{(y1 + y2) / 2:.0f} {x2:.0f},{(y1 + y2) / 2:.0f} {x2:.0f},{y2:.0f}"
            for x1, y1, x2, y2 in legs
        )
        arrows.append((f"M{path}", label, (legs[0][0] + legs[0][2]) / 2, (legs[0][1] + legs[0][3]) / 2 + 3))
    boxes = [(node, x[node] - left - BOX / 2, float(MARGIN + row[node] * ROW)) for node in nodes]
    width = max(x.values(), default=0) - left + BOX / 2 + MARGIN
    return Drawing(width, max(row.values(), default=0) * ROW + HEIGHT + 2 * MARGIN, boxes, arrows)


def _rows(nodes: Sequence[Hashable], edges: Sequence[tuple[Hashable, str, Hashable]]) -> dict[Hashable, int]:
    before: dict[Hashable, set[Hashable]] = {node: set() for node in nodes}
    for start, _, end in edges:
        before[end].add(start)
    row: dict[Hashable, int] = {}
    while left := [node for node in nodes if node not in row]:
        # Where none is ready there is a cycle, which is broken at its first node.
        for node in [node for node in left if before[node] <= row.keys()] or left[:1]:
            row[node] = 1 + max((row[other] for other in before[node] if other in row), default=-1)
    return row


@dataclass
class Chart:
    title: str
    top: str
    marks: list[tuple[int, float, float, float, float, str]]  # series, x, y, width, height, tooltip
    labels: list[str]


def chart(title: str, unit: str, series: Mapping[str, Sequence[float | None]]) -> Chart:
    """Amounts are stacked. Times cannot be added up, so each is a dash at its height."""

    def said(value: float) -> str:
        return span(value) if unit == "seconds" else f"${value:.4f}" if unit == "cost" else f"{value:,.0f}"

    columns, is_stacked = (
        [[value or 0 for value in column] for column in zip(*series.values(), strict=True)],
        unit != "seconds",
    )
    top = max((sum(column) if is_stacked else max(column) for column in columns), default=0)
    marks, labels, step = [], list(series), CHART[0] / max(len(columns), 1)
    for at, column in enumerate(columns):
        level = 0.0
        for number, value in enumerate(column):
            if value:
                height = value / top * (CHART[1] - 3)
                level = level + height if is_stacked else height + 3
                tip = f"{labels[number]}: {said(value)}"
                marks.append((number, at * step, CHART[1] - level, step - 1, height if is_stacked else 3, tip))
    return Chart(title, said(top), marks, labels)
