"""Checks of settings. A tracer passes: `optax.inject_hyperparams` makes them."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MAX_COUNT = 2**31 - 2
MAX_HISTORY_SIZE = 1000
MAX_UPDATE_FREQUENCY = 10_000_000
MAX_PRECONDITIONER_DIM = 16_384


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _number(name: str, value: Any) -> float:
    array = np.asarray(value)
    if array.ndim or not jnp.issubdtype(array.dtype, jnp.number):
        raise ValueError(f"{name} must be one number, got {value!r}.")
    return float(array.real)


def integer(name: str, value: Any, low: int, high: int) -> None:
    """Requires an integer from `low` to `high`."""
    if _is_traced(value):
        return
    if not (low <= _number(name, value) <= high and np.asarray(value).dtype.kind in "iu"):
        raise ValueError(f"{name} must be an integer from {low} to {high:,}, got {value}.")


def interval(name: str, value: Any, high: float = np.inf, advice: str = "", low: int = 0) -> None:
    """Requires a number in [low, high)."""
    if not _is_traced(value) and not low <= _number(name, value) < high:
        raise ValueError(f"{name} must be in [{low}, {high:g}), got {value}.{advice}")


def positive(name: str, value: Any) -> None:
    """Requires a finite number above zero."""
    if not _is_traced(value) and not 0 < _number(name, value) < np.inf:
        raise ValueError(f"{name} must be a positive number, got {value}.")


def update_frequency(value: Any) -> None:
    """Requires a valid `update_frequency`."""
    integer("update_frequency", value, 1, MAX_UPDATE_FREQUENCY)


def learning_rate(value: Any) -> None:
    """Requires a schedule or a number that is not negative."""
    if not callable(value):
        interval("learning_rate", value)


def skip_limit(value: Any) -> None:
    """Requires a valid `max_consecutive_skips`."""
    integer("max_consecutive_skips", value, 0, MAX_COUNT)


def choice(name: str, value: Any, options: Collection[str]) -> None:
    """Requires one of `options`."""
    if not (isinstance(value, str) and value in options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}.")


def decay(name: str, value: Any) -> None:
    """Requires a number in [0, 1)."""
    advice = ""
    if isinstance(value, jax.Array) and value.dtype.itemsize < 4:
        advice = (
            f" optax.inject_hyperparams may have rounded it to {value.dtype}: "
            "pass it hyperparam_dtype=jnp.float32."
        )
    interval(name, value, 1, advice)


def static(name: str, value: Any) -> int:
    """A setting that fixes a shape, as a Python integer."""
    if _is_traced(value):
        raise ValueError(
            f"{name} fixes the shape of the state, so init cannot take it traced. With "
            f"optax.inject_hyperparams, list {name!r} in static_args."
        )
    return int(value)


def same_size(name: str, value: Any, stored: int) -> None:
    """Requires that the state was made with this setting."""
    if not _is_traced(value) and int(value) != stored:
        raise ValueError(
            f"This optimizer has {name}={value}, but its state was made with {name}={stored}. "
            "Restore a checkpoint with the settings that saved it, or start again from init."
        )


def float_dtype(name: str, value: Any) -> np.dtype | None:
    """Requires None or a real floating-point type."""
    if value is None:
        return None
    if isinstance(value, jax.Array):
        raise ValueError(
            f"{name} must be a type, got an array. optax.inject_hyperparams takes jnp.bfloat16 "
            f"for a schedule: pass the string 'bfloat16', or list {name!r} in static_args."
        )
    try:
        is_float = jnp.issubdtype(value, jnp.floating)
    except TypeError:
        is_float = False
    if not is_float:
        raise ValueError(f"{name} must be a floating-point type such as 'bfloat16', got {value!r}.")
    return jax.dtypes.canonicalize_dtype(value)


def optional_size(name: str, value: int | None, least: int = 1) -> int | None:
    """Requires None or a count of examples, and returns it as a Python integer."""
    if value is None:
        return None
    integer(name, value, least, MAX_COUNT)
    return int(value)


def same_layers(wanted: Any, stored: Any) -> None:
    """Requires that the state's Kronecker factors were made for these layers."""
    if wanted != stored:
        raise ValueError(
            "The optimizer's state was made for other layer_axes. Restore a checkpoint with the "
            "settings that saved it, or open it with upgrade_state."
        )
