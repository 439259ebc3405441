"""Tensors that have a shape and a type but no data, so that a model of any size takes no memory.

The weights have no data, nor has anything that follows from them. The batch, positions and small
masks stay real, so that code which looks at them takes the branch that it would really take.
"""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from glassformer.errors import UserError
from glassformer.verify.instruments import tensors_in

LARGEST_REAL = 2**24  # bytes
_SMALL = 2**16  # the same for a new weight, and for a tensor that is random or empty
_SIGNS = ("FakeTensor", "tensor subclasses", "meta tensor", "Cannot swap", "uninitialized param")
_CPU = torch.device("cpu")
_READS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class _Fakes(FakeTensorMode):
    is_allowed = False

    def __deepcopy__(self, memo: object) -> "_Fakes":
        return self  # a copied module's tensors must go on meeting the others

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_allowed:
            raise UserError(
                "This tensor has no data: the model's code kept it, as a cache does, while its "
                "cost was traced. Clear that cache, or keep the tensor on a module."
            )
        try:
            return super().dispatch(*args, **kwargs)
        finally:  # `Module.to` refuses a fake parameter while this holds a weak reference to it
            self.fake_tensor_converter.tensor_memo.clear()


@cache
def _fakes() -> _Fakes:
    """One for all traces, since tensors of two cannot meet."""
    return _Fakes(allow_non_fake_inputs=True, allow_fallback_kernels=False)


@contextmanager
def allowing_fakes() -> Iterator[None]:
    """Outside this, a tensor without data refuses to be used, and so never passes for a result."""
    fakes, log = _fakes(), logging.getLogger(fake_tensor.__name__)
    before = fakes.is_allowed, log.disabled
    fakes.is_allowed = log.disabled = True  # it logs a traceback for each error that it raises
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Accessing the data pointer")  # as `deepcopy` does
            yield
    finally:
        fakes.is_allowed, log.disabled = before


class WithoutData(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._fakes = _fakes()
        # Real tensors into which one without data was written. Their values are out of date.
        self._stale: WeakSet[torch.UntypedStorage] = WeakSet()
        self._largest = LARGEST_REAL

    @contextmanager
    def building(self, model: nn.Module) -> Iterator[None]:
        """For adding to a model. Before and after, its weights lose whatever data they have."""
        self._empty_out(model)
        self._largest = _SMALL
        try:
            with self:
                yield
        finally:
            self._largest = LARGEST_REAL
        self._empty_out(model)

    def _empty_out(self, model: nn.Module) -> None:
        for tensor in (*model.parameters(), *(x for x in model.buffers() if x.is_meta)):
            if not isinstance(tensor, FakeTensor):
                torch.utils.swap_tensors(tensor, self.like(tensor))  # so that a tied one stays tied

    def like(self, tensor: Tensor) -> Tensor:
        """On the CPU, and in fp32 if it holds floats."""
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        blank = FakeTensor(self._fakes, torch.empty(tensor.shape, dtype=dtype, device="meta"), _CPU)
        is_parameter = isinstance(tensor, nn.Parameter)
        return nn.Parameter(blank, tensor.requires_grad) if is_parameter else blank

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if func.__name__.startswith("mkldnn_rnn"):  # the size of what an LSTM saves is unknown
            raise fake_tensor.UnsupportedOperatorException(func)
        kwargs = kwargs or {}
        inputs = tensors_in([*args, *kwargs.values()])
        is_real = not any(isinstance(x, FakeTensor) for x in inputs)
        if is_real and func.is_view:
            return func(*args, **kwargs)
        if is_real and not any(x.untyped_storage() in self._stale for x in inputs):
            is_noise = torch.Tag.nondeterministic_seeded in func.tags or "empty" in func.__name__
            largest = _SMALL if is_noise else self._largest
            with suppress(*_READS_VALUES), self._fakes:
                result = None if func._schema.is_mutable else func(*args, **kwargs)
                if any(x.nbytes > largest and not x.is_meta for x in tensors_in([result])):
                    return result
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            self._mark_stale(func, tensors_in([kwargs.get("out", args[0])]))
        with self._fakes:
            return func(*args, **kwargs)

    def _mark_stale(self, func: Any, written: list[Tensor]) -> None:
        for tensor in written:
            if not isinstance(tensor, FakeTensor):
                if not tensor.is_floating_point():  # counts, which `tolist` would read unseen
                    raise fake_tensor.DataDependentOutputException(func)
                self._stale.add(tensor.untyped_storage())


def needs_values(error: BaseException | None) -> bool:
    """Whether this error, or one behind it, comes from the lack of data and not from a mistake."""
    if error is None:
        return False
    is_known = isinstance(error, (*_READS_VALUES, fake_tensor.UnsupportedOperatorException))
    is_about_fakes = any(word in str(error) for word in _SIGNS)
    return is_known or is_about_fakes or needs_values(error.__cause__)
