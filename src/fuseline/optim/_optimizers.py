"""Optimisers hold their parameters and state by name, and write to them in place."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakSet

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost, as_array, ndarray
from fuseline.arrays.symbolic import TracedFloat, pinned
from fuseline.arrays.tracking import alias
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ir.view import disjoint
from fuseline.graph.ops import dtypes
from fuseline.numpy._devices import move
from fuseline.optim._groups import members
from fuseline.optim._rules import AdamRule, Rule, SGDRule, require_range
from fuseline.runtime.memory.weights import weights
from fuseline.runtime.stepping import steps
from fuseline.transforms.containers import leaves

_Groups: TypeAlias = Sequence[Mapping[str, Any]]
_optimizers: "WeakSet[Optimizer]" = WeakSet()


def _require_apart(parameters: dict[str, Any]) -> None:
    by_storage: dict[Any, list[str]] = {}
    for name, array in parameters.items():
        by_storage.setdefault(array._storage, []).extend([name] * bool(array.size))
    for names in by_storage.values():
        for first, second in itertools.combinations(names, 2):
            if not disjoint(parameters[first]._view, parameters[second]._view):
                raise ArgumentError(
                    f"{first!r} and {second!r} share elements, which would be updated twice; keep one array in one "
                    "model, and take any view of it in forward"
                )


def _rate(lr: Any) -> Any:
    if (isinstance(lr, Lazy | np.ndarray) and not lr.ndim) or type(lr) is TracedFloat:
        return lr
    require_range("lr", lr := pinned(lr))
    return lr


class Optimizer:
    """`parameters` is a model, or nested tuples, lists and dicts of arrays and models.

    `lr` is a number, or a schedule: a function from the count of earlier steps, as an array, to the rate.

    Each of `groups` is a dict. Its "params" picks some of the parameters, as modules, arrays or patterns of names, and
    its other entries replace the optimiser's options for those. `rates` has each group's `lr`, or None for the usual.
    """

    def __init__(self, parameters: Any, lr: Any, groups: _Groups, rule: Callable[..., Rule], **options: Any) -> None:
        if isinstance(parameters, list | tuple) and any(isinstance(x, dict) and "params" in x for x in parameters):
            raise ArgumentTypeError(
                "pass the model first, since gradients go by its names, and these dicts as `groups`"
            )
        self.lr, self._given, self._parameters = lr, parameters, leaves(parameters)
        if not self._parameters:
            raise ArgumentError(f"{type(self).__name__} was given no parameters")
        for name, array in self._parameters.items():
            if type(array) is not ndarray or dtypes.kind(array.dtype) != "f" or not array.flags.writeable:
                what = f"the parameter {name!r}" if name else f"`parameters`, of type {type(array).__name__},"
                raise ArgumentTypeError(f"{what} must be a module, or a writeable fuseline array of floats")
        _require_apart(self._parameters)
        names = members(groups, self._parameters, ["lr", *options])
        rules = [rule(**{name: group.get(name, usual) for name, usual in options.items()}) for group in (*groups, {})]
        self._groups, self.rates = list(zip(names, rules, strict=True)), [group.get("lr") for group in groups]
        for rate in (lr, *(rate for rate in self.rates if rate is not None)):
            if not callable(rate):
                require_range("lr", rate)
        self._dtype = np.result_type(*{dtypes.widened(array.dtype) for array in self._parameters.values()})
        self._steps = xp.zeros((), np.int32)
        self._moments: dict[str, dict[str, Any]] = {}
        for own, its_rule in self._groups:
            for moment, name in itertools.product(its_rule.moments, own):
                array = self._parameters[name]
                self._moments.setdefault(moment, {})[name] = xp.zeros_like(array, dtypes.widened(array.dtype))
        weights.update(array._storage for array in (*self._parameters.values(), *self.state_dict().values()))
        _optimizers.add(self)
        self._follow()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)
        if type(self._steps) is ndarray:
            _optimizers.add(self)

    def _follow(self) -> None:
        """The count of steps is committed to no device, since parameters on several may need it."""
        placed = {name: x._storage.device for name, x in self._parameters.items() if x._storage.committed}
        for arrays in self._moments.values():
            for name in arrays.keys() & placed.keys():
                move([arrays[name]], placed[name])
        if placed:
            move([self._steps], next(iter(placed.values())), commit=False)

    def state_dict(self) -> dict[str, Any]:
        """Its own arrays by name: `steps`, and each moment of each parameter."""
        moments = {f"{moment}/{name}": x for moment, arrays in self._moments.items() for name, x in arrays.items()}
        return {"steps": self._steps} | moments

    def _require_the_same_arrays(self) -> None:
        """Gradients go by name, so they would fit arrays that the model no longer has."""
        if type(self._steps) is not ndarray:
            raise ArgumentError("a pickle parts an optimiser from its parameters; use nn.save and nn.load")
        if replaced := [name for name, x in leaves(self._given).items() if self._parameters.get(name, x) is not x]:
            raise ArgumentError(
                f"{', '.join(map(repr, replaced))} got another array after the optimiser was made, and would not be "
                "trained; make a new optimiser, or write the values with `array[...] = values`"
            )

    def _checked(self, gradients: Any) -> dict[str, Any]:
        try:
            found = {name: as_array(gradient) for name, gradient in leaves(gradients).items()}
        except NeedsHost:
            raise ArgumentTypeError("the gradients must be arrays of numbers") from None
        faults = [f"{name!r} has none" for name in self._parameters if name not in found]
        for name, gradient in found.items():
            if name not in self._parameters:
                faults.append(f"{name!r} is no parameter")
            elif gradient.shape != (shape := self._parameters[name].shape):
                faults.append(f"{name!r} has shape {shape}, and its gradient {gradient.shape}")
        if faults:
            raise ArgumentError(
                f"the gradients do not fit the parameters, and nothing was changed: {'; '.join(faults)}"
            )
        return found

    def step(self, gradients: Any, lr: Any = None) -> None:
        """Update the parameters by what `fl.grad` gave for them. `lr` replaces the usual rate for this step alone."""
        self._require_the_same_arrays()
        if len(self.rates) != len(self._groups) - 1:
            raise ArgumentError(
                f"rates is {self.rates!r}, but must have one entry for each of {len(self._groups) - 1} groups"
            )
        found, lr = self._checked(gradients), self.lr if lr is None else lr
        with steps.held():  # Through `alias`, small parameters are updated where the large ones are.
            count = alias(self._steps)
            earlier = count.astype(self._dtype)
            rates = [lr if own is None else own for own in (*self.rates, None)]
            rates = [_rate(rate(earlier) if callable(rate) else rate) for rate in rates]
            self._steps[...] = count + 1
            for (names, rule), rate in zip(self._groups, rates, strict=True):
                factors = rule.factors(rate, earlier + 1)
                for name in names:
                    self._update(name, found[name], rule, factors)

    def _update(self, name: str, gradient: Any, rule: Rule, factors: Sequence[Any]) -> None:
        parameter, moments = self._parameters[name], [self._moments[moment][name] for moment in rule.moments]
        wide = dtypes.widened(parameter.dtype)
        own = [x.astype(wide) if hasattr(x, "astype") else x for x in factors]
        arrays = [alias(x).astype(wide, copy=False) for x in (parameter, gradient, *moments)]
        for target, value in zip((parameter, *moments), rule.updated(*arrays, *own), strict=True):
            target[...] = value


def follow_parameters() -> None:
    """Move the state of each optimiser to where its parameters now live."""
    for optimizer in list(_optimizers):
        optimizer._follow()


class SGD(Optimizer):
    def __init__(
        self,
        parameters: Any,
        lr: Any,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        groups: _Groups = (),
    ) -> None:
        super().__init__(
            parameters, lr, groups, SGDRule, momentum=momentum, weight_decay=weight_decay, nesterov=nesterov
        )


class Adam(Optimizer):
    _decoupled = False

    def __init__(
        self,
        parameters: Any,
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        groups: _Groups = (),
    ) -> None:
        rule = partial(AdamRule, decoupled=self._decoupled)
        super().__init__(parameters, lr, groups, rule, betas=betas, eps=eps, weight_decay=weight_decay)


class AdamW(Adam):
    """Adam whose decay shrinks the parameters, and is no part of the gradient."""

    _decoupled = True

    def __init__(
        self,
        parameters: Any,
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        groups: _Groups = (),
    ) -> None:
        super().__init__(parameters, lr, betas, eps, weight_decay, groups=groups)
