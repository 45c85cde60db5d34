"""NumPy stand-ins for a kernel's values, pointers, shared memory and tensor maps."""

import operator
from fractions import Fraction
from types import SimpleNamespace

import ml_dtypes
import numpy as np


class SimulationError(AssertionError):
    """The kernel did something that a card would punish."""


def require(condition, message):
    if not condition:
        raise SimulationError(message)


def poison(dtype):
    return 127 if np.dtype(dtype).kind == "i" else np.nan


class Scalar(int):
    """A run-time integer. A card rounds negative quotients the other way, so they are refused."""

    def to(self, dtype):
        return self


def _lift(name, function):
    def method(left, right):
        if not isinstance(left, int) or not isinstance(right, int):
            return NotImplemented
        if name in ("floordiv", "mod"):
            require(int(left) >= 0 and int(right) > 0, f"{left} is divided by {right}")
        return Scalar(function(int(left), int(right)))

    setattr(Scalar, f"__{name}__", method)
    setattr(Scalar, f"__r{name}__", lambda right, left: method(left, right))


for _name in ("add", "sub", "mul", "floordiv", "mod", "and", "or", "xor", "lt", "gt", "eq"):
    _lift(_name, getattr(operator, f"__{_name}__"))
Scalar.__neg__ = lambda self: 0 - self


def saturated(values, dtype):
    """A card's conversion to an 8-bit float gives no infinity, nor a NaN in its place."""
    if not np.dtype(dtype).name.startswith("float8"):
        return values
    largest = float(ml_dtypes.finfo(dtype).max)
    return np.clip(values.astype(np.float32), -largest, largest)


class Block(np.ndarray):
    """A tensor in registers. As in Triton, `+=` makes a new one."""

    __iadd__ = np.ndarray.__add__
    __iand__ = np.ndarray.__and__
    type = SimpleNamespace(layout=None)

    def to(self, dtype, bitcast=False):
        if bitcast:
            return self.view(dtype)
        return saturated(self, dtype).astype(dtype)

    def permute(self, *order):
        return self.transpose(order)

    def broadcast_to(self, *shape):
        return np.broadcast_to(self, shape, subok=True)

    def split(self):
        return self[..., 0], self[..., 1]


class Pointers:
    __array_ufunc__ = None

    def __init__(self, memory, offsets=0):
        self.memory, self.offsets = memory, offsets

    def __add__(self, offsets):
        return Pointers(self.memory, self.offsets + offsets)

    def to(self, pointer_type):
        return Pointers(self.memory[self.offsets :].view(pointer_type))

    def exchange(self, change):
        """An atomic operation on one value."""
        found = int(self.memory[self.offsets])
        self.memory[self.offsets] = change(found)
        return Scalar(found)

    def permute(self, *order):
        return Pointers(self.memory, self.offsets.transpose(order))

    @property
    def dtype(self):
        return self

    @property
    def element_ty(self):
        return self.memory.dtype

    def load(self, mask, other):
        offsets, mask = self._checked(mask)
        values = np.full(offsets.shape, other, self.memory.dtype)
        values[mask] = self.memory[offsets[mask]]
        return values.view(Block)

    def store(self, values, mask):
        offsets, mask = self._checked(mask)
        self.memory[offsets[mask]] = np.broadcast_to(values, mask.shape)[mask]

    def _checked(self, mask):
        offsets, mask = np.broadcast_arrays(self.offsets, np.asarray(mask, bool))
        used = offsets[mask]
        require(((used >= 0) & (used < self.memory.size)).all(), "an access lies outside a buffer")
        return offsets, mask


class Shared:
    """A view of shared memory."""

    def __init__(self, array):
        self.array = array
        self.shape, self.dtype = list(array.shape), array.dtype

    def index(self, index):
        require(0 <= index < self.shape[0], f"slot {index} of {self.shape[0]} is used")
        return Shared(self.array[int(index)])

    def reshape(self, shape):
        return Shared(self.array.reshape(shape))

    def slice(self, start, length):
        return Shared(self.array[start : start + length])

    def permute(self, order):
        return Shared(self.array.transpose(order))

    def load(self, layout):
        return self.array.copy().view(Block)

    def store(self, values):
        self.array[...] = values

    @property
    def address(self):
        return self.array.ctypes.data

    def stretched(self, shape):
        """From the same start, perhaps over its neighbours."""
        memory = self.array.base.reshape(-1)
        rest = memory[(self.address - memory.ctypes.data) // memory.itemsize :]
        require(np.prod(shape) <= rest.size, "a box reaches outside its buffer")
        return Shared(rest[: np.prod(shape)].reshape(shape))


class PatchTile(Shared):
    """Groups of 8 rows, `pitch` apart. They are read only when its array is."""

    def __init__(self, stage, start, pitch, order=(0, 1)):
        self._given = stage, start, pitch
        self._order, self.dtype = order, stage.dtype
        self.shape = [stage.shape[axis] for axis in order]

    @property
    def array(self):
        stage, start, pitch = self._given
        group, row = np.divmod(np.arange(stage.shape[0]), 8)
        rows = start + group * pitch + row
        return stage.stretched((rows[-1] + 1, stage.shape[1])).array[rows].transpose(self._order)

    @property
    def address(self):
        """As if there were no gaps between the groups."""
        stage, start, pitch = self._given
        return stage.address + Fraction(8 * start, pitch) * stage.array.strides[0]

    def permute(self, order):
        return PatchTile(*self._given, order)


def _vectors_at(memory, addresses):
    inside = (addresses >= 0) & (addresses < memory.nbytes)
    require((inside & (addresses % 16 == 0)).all(), "a shared address is stray or unaligned")
    return addresses[..., None] // 2 + np.arange(8)


def load_matrices(memory, addresses, is_transposed):
    """`ldmatrix.x4` for each 16 columns of a left operand, from each thread's first address."""
    by_lane = addresses.reshape(4, 16, -1, 16)[:, :8, :, :8:2].transpose(0, 2, 1, 3)
    # Warp, 16 columns, matrix across, matrix down, row, column.
    matrices = memory[_vectors_at(memory, by_lane.reshape(4, -1, 2, 2, 8))]
    matrices = matrices.swapaxes(4, 5) if is_transposed else matrices
    return matrices.transpose(0, 3, 4, 1, 2, 5).reshape(addresses.shape).view(np.uint16).view(Block)


def store_vectors(memory, values, addresses, is_wanted):
    addresses, is_wanted = (
        np.broadcast_to(a, values.shape)[:, ::8] for a in (addresses, is_wanted)
    )
    vectors = values.reshape(*addresses.shape, 8)
    memory[_vectors_at(memory, addresses[is_wanted != 0])] = vectors[is_wanted != 0]


class Descriptor:
    """A tensor map, held to the limits of the driver's encoders."""

    layout = None

    def __init__(self, view, memory):
        self.view, self.memory = view, memory
        self.dtype = memory.dtype
        self.shape = list(view.declared_box or view.box)
        self.steps = view.steps or (1,) * len(view.shape)
        last = view.offset + np.dot(np.subtract(view.shape, 1), view.strides)
        spans = view.box if view.corners else np.multiply(view.box, self.steps)
        aligned = [view.offset, view.box[-1], *view.strides[:-1]]
        require(last < memory.size, "a tensor map reaches outside its buffer")
        require(len(view.shape) <= 5, "a tensor map has over five axes")
        require(view.strides[-1] == self.steps[-1] == 1, "the fastest axis is not dense")
        require(all(count * memory.itemsize % 16 == 0 for count in aligned), "not 16-byte aligned")
        require(max(self.steps) <= 8 and max(spans) <= 256, "a box is too large")

    @property
    def block_type(self):
        return self

    def box_at(self, corner, shifts=()):
        """The box's elements, and which of them lie inside the tensor."""
        view = self.view
        require(corner[-1] * self.memory.itemsize % 16 == 0, "a box is not 16-byte aligned")
        require(bool(view.corners) == bool(shifts), "a load's mode is not its tensor map's")
        if view.corners:
            grids = self._windows_from(corner, shifts)
        else:
            ranges = zip(corner, view.box, self.steps, strict=True)
            grids = np.ix_(*(int(start) + step * np.arange(size) for start, size, step in ranges))
        offsets, inside = view.offset, True
        for grid, size, stride in zip(grids, view.shape, view.strides, strict=True):
            offsets, inside = offsets + grid * stride, inside & (grid >= 0) & (grid < size)
        return Pointers(self.memory, offsets), inside

    def _windows_from(self, corner, shifts):
        """im2col's coordinates. At the end of its windows an axis starts again, and carries."""
        view, limit = self.view, 2 ** {1: 16, 2: 8, 3: 5}[len(shifts)]
        require(all(0 <= shift < limit for shift in shifts), "a shift is out of range")
        require(all(-limit <= 2 * each < limit for each in np.ravel(view.corners)), "a far corner")
        image, *starts, channel = map(int, corner)
        moves = np.arange(view.box[0])[:, None]
        grids = [channel + np.arange(view.box[1])]
        spatial = zip(starts, shifts, view.corners, view.shape[1:-1], self.steps[1:-1], strict=True)
        for start, shift, (lower, upper), size, step in reversed(list(spatial)):
            windows = range(lower, size + upper, step)
            require(start in windows, "a load starts outside the windows")
            moves, window = np.divmod(windows.index(start) + moves, len(windows))
            grids.insert(0, lower + window * step + int(shift))
        return [image + moves, *grids]
