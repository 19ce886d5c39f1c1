"""The value and gradient of a loss, summed over partitions of data that stay on the workers of a Dask cluster."""

import functools
import io
import math
import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any

import cloudpickle
import numpy as np

from jitgrad.api.function import Function
from jitgrad.api.public import jit, value_and_grad
from jitgrad.api.ravel import Unravel, ravel
from jitgrad.errors import JitgradError
from jitgrad.extras import require

dask, dask_array, distributed = (require(module, extra="dask") for module in ("dask", "dask.array", "distributed"))
__all__ = ["summed_value_and_grad"]


class summed_value_and_grad:
    """A function `(params, *args)` for the sum of `value_and_grad(loss)(params, *partition, *args)` over partitions.

    Each item of `data` is an array, Dask's or NumPy's, which is split by rows, or a list with a future, a delayed
    object or a value for each partition. The workers get `loss`, and what it reads, as they are at the first call.
    """

    def __init__(self, loss: Callable[..., Any], /, *data: Any, client: Any = None) -> None:
        self.client = client or distributed.get_client()
        self.value_and_grad = value_and_grad(loss)
        # One future holds all of a partition, so that its parts are on one worker.
        self.partitions = self.client.compute(list(map(dask.delayed(_dense), _partitions(data, self.client))))
        self.sent: dict[bytes, Any] = {}  # The future of a pickled function, for each structure of the parameters.

    def __call__(self, params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        flat, unravel = ravel(params)
        # Pickled here, or Dask would search them for futures and tasks, and rebuild their containers.
        arguments = [cloudpickle.dumps((flat, args, kwargs))] * len(self.partitions)
        try:
            terms = self.client.map(_term, self.partitions, arguments, pickled=self._send(unravel), pure=False)
            values, gradients = zip(*self.client.gather(terms), strict=True)
        except CancelledError as error:
            raise JitgradError(
                "a partition was cancelled, or was lost with its worker and cannot be computed again. Scatter the data "
                "again and make a new function, or pass Dask arrays or delayed objects, which can be recomputed."
            ) from error
        return sum(values), unravel(sum(gradients))

    def _send(self, unravel: Unravel) -> Any:
        _Describer(file := io.BytesIO()).dump(unravel)
        if (structure := file.getvalue()) not in self.sent:
            function = jit(functools.partial(_on_vectors, self.value_and_grad, unravel))
            # A task's result, unlike scattered data, survives the loss of a worker.
            self.sent[structure] = self.client.submit(bytes, cloudpickle.dumps(function), pure=False), unravel
        return self.sent[structure][0]


class _Describer(pickle.Pickler):
    """Knows a class by its identity, which holds for as long as `sent` keeps what was described."""

    def persistent_id(self, thing: Any) -> int | None:
        return id(thing) if isinstance(thing, type) else None


def _partitions(data: Sequence[Any], client: Any) -> list[list[Any]]:
    for item in data:
        if not isinstance(item, list | tuple) and not (isinstance(item, np.ndarray | dask_array.Array) and item.ndim):
            raise TypeError(
                f"cannot split a {type(item).__name__} into partitions; pass an array with rows, or a list of futures "
                "or delayed objects. What all partitions share is an argument of the call."
            )
    arrays = [item for item in data if not isinstance(item, list | tuple)]
    rows = _row_chunks(arrays, client) if arrays else ()
    columns = [item if isinstance(item, list | tuple) else _blocks(item, rows) for item in data]
    if len(counts := {*map(len, columns)}) != 1 or 0 in counts:
        raise ValueError(f"the data need one number of partitions, and at least 1, but have {[*map(len, columns)]}")
    return list(map(list, zip(*columns, strict=True)))


def _row_chunks(arrays: Sequence[Any], client: Any) -> Any:
    """Those of the first Dask array, or else one for each of the cluster's threads."""
    lengths = [array.shape[0] for array in arrays]
    if len(np.unique(lengths)) > 1:  # It takes unknown lengths, which are NaN, to be equal.
        raise ValueError(f"the arrays need the same number of rows, but have {lengths}")
    chunked = [array.chunks[0] for array in arrays if isinstance(array, dask_array.Array)]
    return chunked[0] if chunked else max(1, math.ceil(lengths[0] / max(1, sum(client.nthreads().values()))))


def _blocks(array: Any, rows: Any) -> list[Any]:
    chunks = rows, *[-1] * (array.ndim - 1)
    chunked = (
        dask_array.from_array(array, chunks, name=False) if isinstance(array, np.ndarray) else array.rechunk(chunks)
    )
    return list(chunked.to_delayed().ravel())


def _dense(partition: Sequence[Any]) -> tuple[Any, ...]:
    """An array that Dask has moved may be unaligned, which would cost another trace, and a copy in each call."""
    return tuple(np.require(part, requirements=["C", "A"]) if type(part) is np.ndarray else part for part in partition)


def _on_vectors(function: Function, unravel: Unravel, flat: np.ndarray, /, *args: Any, **kwargs: Any) -> Any:
    value, gradient = function(unravel(flat), *args, **kwargs)
    return value, ravel(gradient)[0]


vars(_on_vectors)["is_traced"] = True

# A worker keeps the function itself, with its traces. Dask may drop or spill its copy of a future at any time.
_loaded, _LOADING = functools.lru_cache(maxsize=8)(pickle.loads), threading.Lock()


def _term(partition: Sequence[Any], arguments: bytes, pickled: bytes) -> tuple[Any, np.ndarray]:
    with _LOADING:
        function = _loaded(pickled)
    flat, args, kwargs = pickle.loads(arguments)
    return function(flat, *_dense(partition), *args, **kwargs)
