"""Checks a caller's arrays, and presents them as the flat buffers that a kernel takes."""

from collections.abc import Callable, Mapping
from typing import Any

from convtune.drivers.base import Buffers, Driver
from convtune.errors import InputError
from convtune.launches import Workspace
from convtune.problem import ROLES, Problem, Role, View
from convtune.validation.arrays import Array, arrays_for


class Operands:
    def __init__(self, problem: Problem, driver: Driver) -> None:
        self._problem = problem
        self._arrays = arrays_for(driver.torch_device)
        self._is_torch = driver.torch_device is not None
        self._alignment = 16 if self._is_torch else 64
        self._views = {role: _view(problem, role) for role in ROLES}
        self._dtypes = {role: self._arrays.dtype(problem.tensor(role).dtype) for role in ROLES}

    def flatten(self, given: Mapping[str, Any]) -> tuple[Buffers, Callable[[], None]]:
        """The buffers, and a function to call afterwards, in case the result's was a copy."""
        result = self._problem.result_role
        arrays = {role: self._checked(role, given[role]) for role in ROLES}
        buffers = {}
        is_copied = {role: not self._is_usable(role, arrays[role]) for role in ROLES}
        # A kernel reads its inputs after it has begun to write.
        is_copied[result] |= any(
            self._overlap(arrays[result], arrays[r]) for r in ROLES if r != result
        )
        for role, array in arrays.items():
            tensor = self._problem.tensor(role)
            if is_copied[role]:
                buffers[role] = self._arrays.empty(tensor.numel, tensor.dtype)
                if role != result:
                    self._arrays.view(buffers[role], self._views[role])[...] = array
            else:
                buffers[role] = self._flat(array, tensor.numel)

        def write_back() -> None:
            if is_copied[result]:
                arrays[result][...] = self._arrays.view(buffers[result], self._views[result])

        return dict(buffers.items()), write_back

    def on_torch_axes(self, buffers: Buffers) -> list[Array]:
        return [self._arrays.view(buffers[role], self._views[role]) for role in ROLES]

    def allocate(self, workspaces: Mapping[str, Workspace]) -> Buffers:
        """New for each call, so that streams, threads and graphs never share one."""
        return {name: self._arrays.empty(w.count, w.dtype) for name, w in workspaces.items()}

    def _checked(self, role: Role, array: Any) -> Array:
        xp, device = self._arrays.xp, self._arrays.torch_device
        if not isinstance(array, xp.Tensor if self._is_torch else xp.ndarray):
            kind = f"a torch tensor on {device}" if self._is_torch else "a NumPy array"
            raise InputError(f"{role} must be {kind}, not a {type(array).__name__}")
        if self._is_torch and str(array.device) != device:
            raise InputError(f"{role} must be on {device}, not {array.device}")
        if array.dtype != self._dtypes[role]:
            raise InputError(f"{role} must have type {self._dtypes[role]}, not {array.dtype}")
        if tuple(array.shape) != self._views[role].shape:
            shape = self._views[role].shape
            raise InputError(f"{role} must have shape {shape}, not {tuple(array.shape)}")
        if not self._is_torch and role == self._problem.result_role and not array.flags.writeable:
            raise InputError(f"{role} is the result, so it must be writable")
        return array.detach() if self._is_torch else array

    def _is_usable(self, role: Role, array: Array) -> bool:
        view = self._views[role]
        strides = array.stride() if self._is_torch else [s / array.itemsize for s in array.strides]
        axes = zip(view.shape, view.strides, strides, strict=True)
        is_laid_out = all(size == 1 or wanted == found for size, wanted, found in axes)
        is_writable = self._is_torch or array.flags.writeable
        return is_laid_out and is_writable and self._address(array) % self._alignment == 0

    def _address(self, array: Array) -> int:
        return int(array.data_ptr() if self._is_torch else array.ctypes.data)

    def _overlap(self, first: Array, second: Array) -> bool:
        if not self._is_torch:
            return bool(self._arrays.xp.may_share_memory(first, second))
        distance = self._address(second) - self._address(first)
        return bool(-second.nbytes < distance < first.nbytes)

    def _flat(self, array: Array, count: int) -> Array:
        return array.as_strided((count,), (1,)) if self._is_torch else array.ravel(order="K")


def _view(problem: Problem, role: Role) -> View:
    """On torch's axes, or as stored where the layout parts the groups from the channels."""
    if all(problem.torch_view(each) for each in ROLES) and (view := problem.torch_view(role)):
        return view
    tensor = problem.tensor(role)
    return View(tensor.stored_shape, tuple(map(tensor.stride, tensor.layout)))
