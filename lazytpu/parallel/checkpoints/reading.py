"""Finds a checkpoint's outline for this process, and reads its leaves."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from lazytpu.errors import LazyTPUError
from lazytpu.parallel.checkpoints import teams
from lazytpu.parallel.checkpoints.outlines import Node, leaves_of

#: Format 1 has no outlines, like a checkpoint of PyTorch's own.
_FORMAT = 2
#: In a leaf's name, it comes before the rank whose own value that is.
OF_RANK = "@rank"


def attach_outlines(
    metadata: Any, outlines: Sequence[Mapping[str, bytes]], ranks: Iterable[int]
) -> None:
    """Each entry is a pickle of its own, since one that is not loaded needs none of its classes."""
    once: dict[bytes, bytes] = {}
    shared = [{key: once.setdefault(x, x) for key, x in each.items()} for each in outlines]
    metadata.lazytpu = {"format": _FORMAT, "outlines": dict(zip(ranks, shared, strict=True))}


class Reader:
    def __init__(self, folder: Path) -> None:
        self._files = dcp.FileSystemReader(folder)
        self._metadata = self._files.read_metadata()
        self._files.set_up_storage_reader(self._metadata, True)
        own = getattr(self._metadata, "lazytpu", {"format": 1, "outlines": {}})
        if own["format"] > _FORMAT:
            raise LazyTPUError(f"its format is {own['format']}, which needs a newer lazytpu")
        self._outlines: dict[int, dict[str, bytes]] = own["outlines"]
        self._guessed = {} if self._outlines else _from_names(self._metadata)
        self.has_outlines = bool(self._outlines)
        team = teams.everyone()
        #: This rank's outline, if the job has as many ranks as saved the checkpoint.
        self._own = self._outlines.get(team.rank) if len(self._outlines) == team.size else None

    def keys(self) -> list[str]:
        """The keys of the entries that are meant for this process."""
        groups: Any = [self._own] if self._own is not None else self._outlines.values()
        return [*self._guessed, *dict.fromkeys(key for entries in groups for key in entries)]

    def entry(self, key: str) -> Node | None:
        if self._own and key in self._own:
            return pickle.loads(self._own[key])
        found = dict.fromkeys(each[key] for each in self._outlines.values() if key in each)
        return _merged(list(map(pickle.loads, found))) if found else self._guessed.get(key)

    def names_of_others(self, rank: int) -> set[str]:
        """The names of the leaves that only other ranks have saved."""

        def names(ranks: Iterable[int]) -> set[str]:
            pickles = {x for each in ranks for x in self._outlines.get(each, {}).values()}
            leaves = (leaf for x in pickles for leaf in leaves_of(pickle.loads(x)))
            return {leaf["name"].partition(OF_RANK)[0] for leaf in leaves}

        return names(self._outlines) - names([rank])

    def tensor(self, node: Node) -> dcp.TensorStorageMetadata | None:
        """Its size and dtype, if the node is a tensor."""
        stored = self._metadata.state_dict_metadata[node["name"]] if "name" in node else None
        return stored if isinstance(stored, dcp.TensorStorageMetadata) else None

    def objects(self, node: Node) -> dict[str, Any]:
        """All of its leaves that are not tensors."""
        names = [leaf["name"] for leaf in leaves_of(node) if self.tensor(leaf) is None]
        return self.fill(dict.fromkeys(names))

    def fill(self, flat: dict[str, Any]) -> dict[str, Any]:
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(flat, self._metadata)
        self._files.read_data(planner.create_local_plan(), planner).wait()
        return planner.state_dict


def _merged(nodes: Sequence[Node]) -> Node:
    """The first rank's node, with the keys that only later ranks have."""
    if len(nodes) == 1 or not isinstance(nodes[0].get("children"), dict):
        return nodes[0]
    versions: dict[Any, list[Node]] = {}
    for node in nodes:
        children = node.get("children")
        for key, child in children.items() if isinstance(children, dict) else ():
            versions.setdefault(key, []).append(child)
    return nodes[0] | {"children": {key: _merged(each) for key, each in versions.items()}}


def _from_names(metadata: Any) -> dict[str, Node]:
    """A step of a leaf's path is a list's index or a key as text. An empty dict leaves a gap."""
    root: Any = guessed({})
    for name in metadata.state_dict_metadata:
        place = root
        for step in (metadata.planner_data or {}).get(name, (name,)):
            if isinstance(step, int):
                children = place["children"] = place["children"] or []
                children += [guessed({}) for _ in range(len(children), step + 1)]
                place = children[step]
            else:
                place = place["children"].setdefault(step, guessed({}))
        place.clear()
        place["name"] = name
    for entry in root["children"].values():
        if isinstance(keys := entry.get("children"), dict) and "param_groups" in keys:
            entry["owner"] = "Optimizer"
    return root["children"]


def guessed(children: Any) -> Node:
    return {"children": children, "has_text_keys": True}
