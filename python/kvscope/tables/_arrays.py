"""Checks a caller's arrays, and puts them in the form that the library reads."""

from ctypes import c_void_p
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._calls import EMPTY_ADDRESS, checked_id, pack_matrix


def as_int64(values: ArrayLike, what: str) -> NDArray[np.int64]:
    """Unsigned numbers keep their bits."""
    if isinstance(values, list | tuple):
        # NumPy would make floats of a list that has both a negative id and a large one.
        values = np.array([checked_id(value, f"one of the {what}") for value in values], np.uint64)
    array = np.asarray(values)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{what} must be integers, not {array.dtype}")
    if array.ndim != 1:
        raise ValueError(f"{what} must have one dimension, not the shape {array.shape}")
    return np.require(array, np.int64, ["C", "A"])


def as_floats(values: ArrayLike, shape: tuple[int, ...], what: str) -> NDArray[np.float32]:
    array = np.require(values, np.float32, ["C", "A"])
    if array.shape != shape:
        raise ValueError(f"{what} must have the shape {shape}, not {array.shape}")
    return array


def address(array: NDArray[Any] | None) -> int:
    if array is None:
        return 0
    return array.ctypes.data if array.size else EMPTY_ADDRESS


def pointer(array: NDArray[Any]) -> c_void_p:
    return c_void_p(address(array))


def matrix(array: NDArray[np.float32]) -> bytes:
    return pack_matrix(address(array), *array.shape)
