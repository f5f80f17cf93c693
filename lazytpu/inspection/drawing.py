"""Draws a diagram as inline SVG. graphlay places the boxes and routes the arrows.

Every colour is a tint over the page's own background, and text is in the page's own colour, so one
drawing suits a light theme and a dark one, with or without a style sheet.
"""

import math
from importlib import metadata
from typing import Any

from markupsafe import Markup

from lazytpu.inspection.folding import INPUT, Box, Diagram
from lazytpu.inspection.styles import HUES
from lazytpu.ir import locations

REQUIREMENT = "graphlay>=0.3.1,<0.4"

_WIDEST_TEXT = 40
_TITLE_SIZE, _CAPTION_SIZE = 12, 11
_GLYPH_WIDTH = 0.61  # of a monospace font, in ems
_BOX_HEIGHT, _PADDING, _MARGIN = 38, 11, 10
_CORNER, _ARROWHEAD = 7, 6
_LAYOUT = {
    "direction": "topbottom",
    "spacing": {
        "layer_gap": 22,
        "node_gap": 18,
        "dummy_gap": 12,
        "port_gap": 10,
        "stub": 8,
        "isolated_gap": 14,
        "isolated_max_columns": 3,
    },
}

Point = tuple[float, float]


def is_available() -> bool:
    """graphlay is optional, and young enough for any other minor release to differ."""
    try:
        import graphlay  # noqa: F401

        return metadata.version("graphlay").startswith("0.3.")
    except ImportError:
        return False


def draw(diagram: Diagram) -> Markup:
    import graphlay

    graph = graphlay.Graph()
    for box in diagram.boxes:
        graph.node(width=_width(box), height=_BOX_HEIGHT)
    for (source, target), weak in diagram.arrows.items():
        graph.edge(source, target, weight=1.0 if weak else 4.0)
    layout = graphlay.layout(graph, options=_LAYOUT)

    routes = [[(point["x"], point["y"]) for point in edge["points"]] for edge in layout.edges]
    shapes = [_arrow(*pair) for pair in zip(routes, diagram.arrows.values(), strict=True)]
    shapes += [_box(*pair) for pair in zip(diagram.boxes, layout.nodes, strict=True)]
    corners = [(corner["x"], corner["y"]) for corner in layout.bounds.values()]
    xs, ys = zip(*corners, *(point for route in routes for point in route), strict=True)
    width, height = max(xs) - min(xs) + 2 * _MARGIN, max(ys) - min(ys) + 2 * _MARGIN
    return Markup(
        '<svg role="img" aria-label="{0}" width="{3:.0f}" height="{4:.0f}" '
        'viewBox="{1:.0f} {2:.0f} {3:.0f} {4:.0f}" fill="currentColor" text-anchor="middle" '
        'font-family="ui-monospace, Menlo, Consolas, monospace">{5}</svg>'
    ).format(
        diagram.title, min(xs) - _MARGIN, min(ys) - _MARGIN, width, height, Markup().join(shapes)
    )


def _texts(box: Box) -> tuple[str, str]:
    return locations.clipped(box.title, _WIDEST_TEXT), locations.clipped(
        box.caption, _WIDEST_TEXT + 4
    )


def _width(box: Box) -> int:
    title, caption = _texts(box)
    ems = max(len(title) * _TITLE_SIZE, len(caption) * _CAPTION_SIZE, 6 * _TITLE_SIZE)
    return 2 * math.ceil(ems * _GLYPH_WIDTH / 2 + _PADDING)


def _box(box: Box, placed: dict[str, Any]) -> Markup:
    x, y, width = placed["center"]["x"], placed["center"]["y"], placed["size"]["width"]
    left, top, hue = x - width / 2, y - _BOX_HEIGHT / 2, HUES[box.kind]
    radius = _BOX_HEIGHT / 2 if box.kind == INPUT else 6
    shapes = Markup(
        f'<rect x="{left:.1f}" y="{top:.1f}" width="{width:.0f}" height="{_BOX_HEIGHT}" '
        f'rx="{radius}" fill="{hue}" fill-opacity=".14" stroke="{hue}"/>'
    )
    for shift in (3, 6) if box.layers > 1 else ():  # the edges of the sheets behind it
        shapes += Markup(
            f'<path d="M{left + shift:.1f} {top - shift + 3:.1f}q1 -3 6 -3h{width - 12:.0f}'
            f'q6 0 6 6v{_BOX_HEIGHT - 12}q0 5 -3 6" fill="none" stroke="{hue}"/>'
        )
    return Markup(
        '<g><title>{}</title>{}<text x="{x:.1f}" y="{:.1f}" font-size="{}" font-weight="600">{}'
        '</text><text x="{x:.1f}" y="{:.1f}" font-size="{}" opacity=".75">{}</text></g>'
    ).format(
        box.tooltip,
        shapes,
        y - 3,
        _TITLE_SIZE,
        _texts(box)[0],
        y + 12,
        _CAPTION_SIZE,
        _texts(box)[1],
        x=x,
    )


def _arrow(route: list[Point], weak: bool) -> Markup:
    points = [point for index, point in enumerate(route) if not index or point != route[index - 1]]
    if len(points) < 2:
        return Markup()
    tip, neck = points[-1], _towards(points[-1], points[-2], _ARROWHEAD)
    path = f"M{_xy(points[0])}"
    for before, corner, after in zip(points, points[1:], points[2:], strict=False):
        entry, exit_ = (
            _towards(corner, end, min(_CORNER, math.dist(corner, end) / 2))
            for end in (before, after)
        )
        path += f"L{_xy(entry)}Q{_xy(corner)} {_xy(exit_)}"
    across = ((neck[1] - tip[1]) * 0.55, (tip[0] - neck[0]) * 0.55)
    wings = [(neck[0] + side * across[0], neck[1] + side * across[1]) for side in (1, -1)]
    style = 'opacity=".4" stroke-dasharray="3 3"' if weak else 'opacity=".65"'
    return Markup(
        f'<g {style}><path d="{path}L{_xy(neck)}" fill="none" stroke="currentColor"/>'
        f'<path d="M{_xy(tip)}L{_xy(wings[0])}L{_xy(wings[1])}z"/></g>'
    )


def _towards(start: Point, end: Point, distance: float) -> Point:
    share = distance / math.dist(start, end)
    return start[0] + (end[0] - start[0]) * share, start[1] + (end[1] - start[1]) * share


def _xy(point: Point) -> str:
    return f"{point[0]:.1f} {point[1]:.1f}"
