"""A module holds arrays and other modules in its attributes, and finds them by name."""

import functools
import inspect
import reprlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any, ClassVar, Self

import numpy as np

from fuseline.arrays.array import Lazy, as_array, ndarray, supported
from fuseline.arrays.writing import warn
from fuseline.backends.protocol import DeviceInfo
from fuseline.config import get_config, settings
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ops import dtypes
from fuseline.nn._arrays import floating
from fuseline.nn._paths import forward_in_scope
from fuseline.nn._state import restore
from fuseline.numpy._devices import is_movable, move, opened
from fuseline.optim._optimizers import follow_parameters
from fuseline.runtime.log.scopes import may_be_profiled
from fuseline.runtime.memory.weights import weights
from fuseline.transforms.containers import HasParameters, of_models
from fuseline.transforms.gradients.tape import differentiating
from fuseline.transforms.wrappers import Wrapper

_twins: dict[int, Any] = {}
_reported: dict[int, set[str]] = {}  # by a module's id, the attributes whose scalars have had their warning
_WRAPPERS: dict[type, str] = {functools.partial: "func", MethodType: "__self__"}


def _is_float_scalar(value: Any) -> bool:
    """NumPy's, or a lazy one."""
    return isinstance(value, np.generic) and dtypes.kind(value.dtype) == "f"


def _found(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Module) or type(value) is ndarray or _is_float_scalar(value):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _found(item, f"{path}.{key}")
    elif inside := "__wrapped__" if isinstance(value, Wrapper) else _WRAPPERS.get(type(value)):
        yield from _found(getattr(value, inside), path)


def _children(module: "Module") -> Iterator[tuple[str, Any]]:
    return (pair for name, value in vars(module).items() for pair in _found(value, name) if isinstance(pair[1], Module))


def _needs_warning(module: "Module", attribute: str) -> bool:
    """Once for each attribute, unless it is an option of one of our layers, such as `eps`."""
    if id(module) not in _reported:
        ours = [kind for kind in type(module).__mro__ if kind.__module__.startswith(f"{__package__}.")]
        _reported[id(module)] = {name for kind in ours for name in inspect.signature(kind).parameters}
        weakref.finalize(module, _reported.pop, id(module))
    first = attribute not in _reported[id(module)]
    _reported[id(module)].add(attribute)
    return first


def _held(value: Any) -> Any:
    value = as_array(value) if supported(value) else value
    if type(value) is ndarray:
        weights.add(value._storage)
        of_models.add(value._storage)
    return value


def _unpickled(value: Any) -> Any:
    """A pickle holds real arrays, and only one for all the layers that share it."""
    if not supported(value):
        return value
    if id(value) not in _twins:
        _twins[id(value)] = as_array(value)
        weakref.finalize(value, _twins.pop, id(value))
    return _twins[id(value)]


def _swapped(value: Any, replace: Callable[[Any], Any]) -> Any:
    """Lists and dicts are changed in place, since the program may hold them too."""
    if isinstance(value, dict | list):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := _swapped(item, replace)) is not item:
                value[key] = new
    elif isinstance(value, tuple):
        items = [_swapped(item, replace) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(value, "_make", type(value))(items)
    return replace(value)


class Module(HasParameters):
    """Subclass it, set arrays and modules as attributes, also in lists, tuples and dicts, and write `forward`.

    A floating-point array is a parameter, unless it is a buffer or its attribute's name starts with an underscore.
    A module is found under any name. A scalar is a constant, and one of NumPy's floats gets a warning that says so.
    """

    training = True
    _compute_dtype: Any = None
    _frozen: bool | frozenset[str] = False  # for all its own arrays, or else the names of those that are
    _buffers: frozenset[str] = frozenset()
    _may_be_missing: ClassVar[tuple[str, ...]] = ()  # from a state that is loaded
    _not_kept: ClassVar[tuple[str, ...]] = ()  # names that PyTorch's layer has, and this one has no use for

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value if name[0] == "_" else _swapped(value, _held))

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, _swapped(value, _unpickled))

    def forward(self, *args: Any, **options: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        config = get_config()
        forward = functools.partial(forward_in_scope, self, _children) if may_be_profiled(config) else self.forward
        if self.training or config.gpu_for_inference or config.usage_level == "always_cpu" or differentiating():
            return forward(*args, **options)
        with settings(device="auto", usage_level="always_cpu", min_gpu_elements=config.min_gpu_elements):
            return forward(*args, **options)

    def register_buffer(self, name: str, array: Any) -> None:
        """Set an attribute that is saved with the parameters, and gets no gradient."""
        array = _swapped(array, _held)
        if "." in name or not (array is None or any(not _is_float_scalar(x) for _, x in _found(array, name))):
            raise ArgumentError(f"a buffer is an array under a name with no dot, and not {array!r} under {name!r}")
        self._buffers |= {name}
        setattr(self, name, array)

    def _members(self) -> Iterator[tuple[str, Any]]:
        for name, value in vars(self).items():
            if name[0] != "_" or name in self._buffers:
                # A list or dict may have been given arrays since it was set.
                yield from _found(_swapped(value, _held) if isinstance(value, dict | list) else value, name)
            else:
                yield from (pair for pair in _found(value, name) if isinstance(pair[1], Module))

    def _named_modules(self, prefix: str = "", above: tuple["Module", ...] = ()) -> Iterator[tuple[str, "Module"]]:
        yield prefix, self
        for name, member in self._members():
            if isinstance(member, Module) and not any(member is other for other in (self, *above)):
                yield from member._named_modules(f"{prefix}{name}.", (self, *above))

    def modules(self) -> list["Module"]:
        """This one and all inside it, once each."""
        return list({id(module): module for _, module in self._named_modules()}.values())

    def _is_frozen(self, name: str) -> bool:
        return self._frozen if isinstance(self._frozen, bool) else name in self._frozen

    def _arrays(self) -> Iterator[tuple[str, Lazy, bool | None]]:
        """With each is whether it is frozen, or None if it is no parameter."""
        scalars = []
        for prefix, module in self._named_modules():
            for name, member in module._members():
                if type(member) is ndarray:
                    fixed = dtypes.kind(member.dtype) != "f" or name.partition(".")[0] in module._buffers
                    yield prefix + name, member, None if fixed else module._is_frozen(name)
                elif _is_float_scalar(member) and _needs_warning(module, name.partition(".")[0]):
                    scalars.append(prefix + name)
        if scalars:
            warn(
                f"{type(self).__name__} holds NumPy scalars, which are neither trained nor saved: "
                f"{', '.join(scalars)}. Write np.array(value) to make one a parameter, "
                "or float(value) to keep it as a constant",
                UserWarning,
            )

    def _writable_buffers(self) -> list[Any]:
        return [x for _, x, frozen in self._arrays() if frozen is None and x.flags.writeable]

    def parameters(self) -> dict[str, Any]:
        """The arrays that are trained, by dotted name. One that two layers share has its first name."""
        found: dict[int, tuple[str, Lazy, bool]] = {}
        for name, array, frozen in self._arrays():
            if frozen is not None and (first := found.setdefault(id(array), (name, array, frozen)))[2] != frozen:
                raise ArgumentError(f"{first[0]} and {name} are one array, so freeze both their layers or neither")
        return {name: array for name, array, frozen in found.values() if not frozen}

    def state_dict(self) -> dict[str, Any]:
        """Every parameter and buffer, frozen or not. They are the module's own arrays."""
        return {name: array for name, array, _ in self._arrays()}

    def _allowances(self) -> tuple[set[str], set[str]]:
        """The names that a state may lack, and those that it may have besides."""
        named = list(self._named_modules())
        return (
            {prefix + name for prefix, module in named for name in module._may_be_missing},
            {prefix + name for prefix, module in named for name in module._not_kept},
        )

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> tuple[list[str], list[str]]:
        """Write these values into the module's arrays. If any do not fit, the error lists them and nothing changes.

        Without `strict`, names that only one side has are passed over. It gives the missing and the unexpected ones.
        """
        if not isinstance(state, Mapping):
            raise ArgumentTypeError(
                f"a state is a dict of arrays, and not a {type(state).__name__}; nn.load takes a path"
            )
        return restore(self.state_dict(), state, *self._allowances(), strict, "the state")

    def to(self, device: Any) -> Self:
        """Move its parameters and buffers to a device, by name or as a DeviceInfo, with their optimisers' state.

        They stay the same arrays, so ties, optimisers and jitted functions go on working.
        """
        if not isinstance(device, str | DeviceInfo):
            raise ArgumentTypeError(
                f"to takes a device, such as 'cuda:0', and not {device!r}; compute_in takes a dtype"
            )
        target, state = opened(device), self.state_dict()
        if held := [name for name, array in state.items() if not is_movable(array, target)]:
            raise ArgumentError(
                f"{', '.join(held)} cannot move to {target} while a gradient is being taken, or while another library "
                "or an accelerator holds the memory; nothing was moved"
            )
        move(list(state.values()), target)
        follow_parameters()
        return self

    def _set_everywhere(self, name: str, value: Any) -> Self:
        for module in self.modules():
            object.__setattr__(module, name, value)
        return self

    def train(self, mode: bool = True) -> Self:
        return self._set_everywhere("training", bool(mode))

    @contextmanager
    def _in_mode(self, training: bool) -> Iterator[None]:
        """Afterwards each module has the mode that it had."""
        modes = [(each, each.training) for each in self.modules()]
        try:
            self.train(training)
            yield
        finally:
            for each, mode in modes:
                each.training = mode

    def eval(self) -> Self:
        return self.train(False)

    def freeze(self, frozen: bool = True) -> Self:
        """Leave its arrays out of `parameters()`, and so out of gradients and of optimisers that are made later."""
        return self._set_everywhere("_frozen", bool(frozen))

    def compute_in(self, dtype: Any) -> Self:
        """Do products, convolutions and attention in this dtype, or with None in the weights' own.

        The weights, their gradients, norms and losses keep theirs.
        """
        return self._set_everywhere("_compute_dtype", None if dtype is None else floating(dtype))

    def _for_product(self, weight: Any, *others: Any) -> list[Any]:
        dtype = weight.dtype if self._compute_dtype is None else self._compute_dtype
        return [x if x is None or x.dtype == dtype else x.astype(dtype) for x in (weight, *others)]

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        lines = []
        for name, member in self._members():
            if _is_float_scalar(member):
                continue
            text = f"{member.dtype}{list(member.shape)}" if type(member) is ndarray else repr(member)
            lines.append(f"  {name}: " + text.replace("\n", "\n  "))
        return "\n".join([f"{type(self).__name__}(", *lines, ")"]) if lines else f"{type(self).__name__}()"
