"""Runs a compiled backward pass with each checkpoint's recomputation behind a fence."""

from collections.abc import Callable
from typing import Any

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from lazytpu.tape.recomputing import fenced

_RECOMPUTED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def with_fences(module: fx.GraphModule) -> Callable[..., Any]:
    checkpoints: dict[Any, list[fx.Node]] = {}
    for node in module.graph.nodes:
        if node.op == "call_function" and node.meta.get("recompute") in _RECOMPUTED:
            checkpoints.setdefault(node.meta.get("ac_graph_id"), []).append(node)
    if not checkpoints:
        return module
    by_first = {nodes[0]: nodes for nodes in checkpoints.values()}
    return lambda *args: _Interpreter(module, by_first).run(*args)


class _Interpreter(fx.Interpreter):
    """AOTAutograd puts each recomputed node just before its use. Here they run together."""

    def __init__(self, module: fx.GraphModule, by_first: dict[fx.Node, list[fx.Node]]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.by_first, self.extra_traceback = by_first, False

    def run_node(self, n: fx.Node) -> Any:
        if n not in self.by_first:
            result = super().run_node(n)
            # A gradient takes its last shape before the next fence. XLA would otherwise merge the
            # reshape into a second sum, which no fence waits for.
            is_result = any(user.op == "output" for user in n.users)
            return result.clone() if is_result and getattr(n.target, "is_view", False) else result
        with fenced():
            for node in self.by_first[n]:
                self._run_early(node)
        return self.env[n]

    def _run_early(self, node: fx.Node) -> None:
        """With the inputs that bear no mark, such as a random op that has its state again."""
        if node not in self.env:
            for operand in node.all_input_nodes:
                self._run_early(operand)
            self.env[node] = super().run_node(node)
