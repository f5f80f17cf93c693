"""Says what was done to make a step fit in memory, and what that costs."""

from lazytpu.inspection import units
from lazytpu.ir import locations
from lazytpu.memory.planning import Plan


def described(plan: Plan) -> list[str]:
    lines = []
    for product, count in plan.tiled:
        type_ = product.op.results[0].type
        where = f" at {locations.quoted(product.source)}" if product.source else ""
        lines.append(f"{type_} ({units.size(type_.nbytes)}){where} is computed in {count} tiles")
    if plan.repeated:
        dropped, count = units.size(plan.dropped_bytes), len(plan.repeated)
        lines.append(f"{dropped} of activations are dropped, and {count:,} ops run again")
    if plan.recipe is not None:
        size = sum(plan.recipe.types[x].nbytes for x in plan.recipe.outputs)
        lines.append(f"{units.size(size)} of results stay pending until they are used")
    if not lines:
        return ["only what autograd saves is kept for backward, which costs no further products"]
    before, after = plan.flops()
    extra = max(after - before, 0)
    share = f", or {extra / before:.0%} more" if before else ""
    return [*lines, f"that costs {units.flops(extra)} in products{share}"]
