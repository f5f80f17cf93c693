"""A named grid of devices."""

import operator
from collections.abc import Mapping

from lazytpu.device.api import torch_module
from lazytpu.execute import barrier
from lazytpu.ir.sharding import Axes, describe_mesh, device_count


class Mesh:
    """Devices in a grid with named axes, as in `Mesh({"data": 2, "model": 4})`.

    The last axis joins the nearest devices. One size may be -1, for all that are left. Meshes with
    the same axes are the same mesh.
    """

    def __init__(self, axes: Mapping[str, int]) -> None:
        if not isinstance(axes, Mapping) or not axes:
            raise TypeError(f'Mesh takes axis names and sizes, as in {{"data": 4}}, not {axes!r}')
        sizes = {_checked_name(name): _checked_size(name, size) for name, size in axes.items()}
        rest = [name for name, size in sizes.items() if size == -1]
        if len(rest) > 1:
            raise ValueError(f"only one axis of a mesh can have size -1, not {rest}")
        for name in rest:
            sizes[name], left = divmod(devices_present(), -device_count(tuple(sizes.items())))
            if left:
                raise ValueError(f"{devices_present()} devices do not divide into {dict(axes)}")
        self._axes: Axes = tuple(sizes.items())
        _check_fits(self._axes)

    @property
    def shape(self) -> dict[str, int]:
        return dict(self._axes)

    @property
    def size(self) -> int:
        """The number of devices."""
        return device_count(self._axes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._axes == other._axes

    def __hash__(self) -> int:
        return hash(self._axes)

    def __repr__(self) -> str:
        return describe_mesh(self._axes)


def devices_present() -> int:
    """On all hosts. Inside `preflight`, the chips of its slice."""
    return barrier.executor.device_count


def usable_axes(mesh: Mesh) -> Axes:
    """A mesh may outlive the `preflight` block that it was made for, so each use checks it."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"expected a lazytpu.Mesh, not {type(mesh).__name__}")
    _check_fits(mesh._axes)
    torch_module.init()  # tensors go to a mesh without passing the device's kernels
    return mesh._axes


def _checked_name(name: object) -> str:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ValueError(f"a mesh axis is named with ASCII letters, digits and _, not {name!r}")
    return name


def _checked_size(name: str, size: int) -> int:
    if isinstance(size, bool) or not hasattr(size, "__index__") or (size < 1 and size != -1):
        raise ValueError(f"the size of mesh axis {name!r} must be a positive int, not {size!r}")
    return operator.index(size)


def _check_fits(axes: Axes) -> None:
    needed, present = device_count(axes), devices_present()
    if needed > present:
        advice = ""
        if barrier.executor.target.platform == "cpu":
            advice = f" For virtual CPU devices, start Python with JAX_NUM_CPU_DEVICES={needed}."
        raise ValueError(
            f"{describe_mesh(axes)} needs {needed} devices, but only {present} "
            f"{'is' if present == 1 else 'are'} present.{advice}"
        )
    if needed < present and barrier.executor.host_count > 1:
        raise ValueError(
            f"{describe_mesh(axes)} has {needed} devices, but with several hosts a mesh must use "
            f"all {present}"
        )
