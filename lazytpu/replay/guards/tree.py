"""The paths from a call's roots to its objects, as a survey adds them."""

from collections import deque
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from lazytpu.replay.guards import places
from lazytpu.replay.guards.checks import NO_KEY, Check, Node, describe
from lazytpu.replay.guards.mentions import WHOLE, Use
from lazytpu.replay.guards.places import MISSING, Place
from lazytpu.replay.refusal import NotReplayableError

MOST_NODES = 300_000


class Slot(NamedTuple):
    """A place that the call may write."""

    holder: Node
    place: Place
    key: Any
    node: Node | None = None
    """That of its value."""
    use: Use = WHOLE


class Tree:
    def __init__(self, given: Sequence[Any]) -> None:
        self._edges: dict[Any, Node] = {}
        self._expanded: set[tuple[int, int]] = set()
        self._queue: deque[tuple[Node, Use]] = deque()
        self.nodes = list(map(Node, given, ("args", "kwargs", "fn")))
        #: The first node of each object that can change, by the object's id.
        self.objects: dict[int, Node] = {}
        self.slots: dict[Any, Slot] = {}

    def reads_any(self, holders: Sequence[Any], keys: Container[Any]) -> bool:
        ids = set(map(id, holders))
        return any(id(x.holder.value) in ids and x.key in keys for x in self.slots.values())

    def _root(self, value: Any, label: str) -> Node:
        if (node := self._edges.get(id(value))) is None:
            self.nodes.append(node := Node(value, label))
            self._edges[id(value)] = node
        return node

    def _edge(
        self, parent: Node, reader: Callable[..., Any], label: str = "", key: Any = NO_KEY
    ) -> Node:
        if (node := self._edges.get(name := (id(parent), reader, key))) is None:
            if len(self.nodes) > MOST_NODES:
                raise NotReplayableError(f"it reaches too many objects, by {describe(parent.path)}")
            value = reader(parent.value) if key is NO_KEY else reader(parent.value, key)
            self.nodes.append(node := Node(value, label, parent, reader, key))
            self._edges[name] = node
        return node

    def _leaf(self, parent: Node, reader: Any, check: Check = Check.SAME, label: str = "") -> Node:
        node = self._edge(parent, reader, label)
        node.check = check
        return node

    def _follow(self, parent: Node, reader: Any, label: str = "", key: Any = NO_KEY) -> None:
        self._queue.append((self._edge(parent, reader, label, key), WHOLE))

    def _slot(self, holder: Node, place: Place, key: Any, use: Use, node: Node) -> None:
        known = self.slots.get(name := (id(holder), place, key))
        shared = use if known is None or known.use is use else WHOLE
        self.slots[name] = Slot(holder, place, key, node, shared)
        self._queue.append((node, shared if shared is WHOLE else use))

    def _item(self, holder: Node, key: Any, use: Use, label: str) -> None:
        is_there = places.ITEM.read(holder.value, key) is not MISSING
        quick = dict.__getitem__ if isinstance(holder.value, dict) else list.__getitem__
        node = self._edge(holder, quick if is_there else places.ITEM.read, label, key)
        self._slot(holder, places.ITEM, key, use, node)

    def _field(self, holder: Node, descriptor: Any, use: Use, label: str) -> None:
        node = self._edge(holder, places.FIELD.read, label, descriptor)
        self._slot(holder, places.FIELD, descriptor, use, node)

    def _is_new(self, value: Any, use: Use | None = None) -> bool:
        is_new = (id(value), id(use)) not in self._expanded
        self._expanded.add((id(value), id(use)))
        return is_new

    def _first(self, node: Node) -> Node:
        first = self.objects.setdefault(id(node.value), node)
        node.check = Check.DISTINCT if first is node else first
        return first
