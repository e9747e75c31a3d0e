"""When a solver has stalled, and when a user's tolerance is met. No rule depends on a unit.

A stall is no success. It only starts the probe, which decides.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs._tree import algebra

_SLOW_STEPS = 10
_PATIENCE = 20


class Limits(NamedTuple):
    """The numbers among a solve's arguments. A tolerance of None is not applied."""

    max_steps: Any
    max_passes: Any
    gradient_rtol: Any
    value_rtol: Any
    steps_per_sample: Any
    callback_every: Any
    seed: Any


class Stopping(NamedTuple):
    """What the rules remember of the present loss.

    Attributes:
        first_gradient: The largest entry of its first gradient, or NaN before that.
        first_loss: Likewise, its first value.
        slow_steps: The steps in a row that met `value_rtol`.
        stalls: Counts up while steps gain only rounding. Below zero, it puts off the next probe.
    """

    first_gradient: jax.Array
    first_loss: jax.Array
    slow_steps: jax.Array
    stalls: jax.Array

    @classmethod
    def none(cls, like: jax.Array) -> "Stopping":
        """Before the loss is known."""
        floats = (jnp.full_like(like, jnp.nan) for _ in range(2))
        return cls(*floats, *(jnp.zeros_like(like, jnp.int32) for _ in range(2)))

    def at(self, loss: jax.Array, gradient: jax.Array, leverage: jax.Array) -> "Stopping":
        """Notes a point, with the largest entries of its projected gradient g and g x."""
        first_loss = jnp.where(jnp.isfinite(self.first_loss), self.first_loss, loss)
        # A minimum at zero would be approached until underflow. A bad start only costs a probe.
        eps = float(jnp.finfo(loss.dtype).eps)
        vanishes = jnp.abs(loss) < jnp.maximum(eps**2 * jnp.abs(first_loss), eps * leverage)
        is_due = (self.stalls >= 0) & (vanishes | (gradient == 0))
        return Stopping(
            jnp.where(jnp.isfinite(self.first_gradient), self.first_gradient, gradient),
            first_loss,
            self.slow_steps,
            jnp.where(is_due, _PATIENCE, self.stalls),
        )

    def after(
        self,
        limits: Limits,
        before: jax.Array,
        loss: jax.Array,
        predicted: jax.Array,
        failed: jax.Array,
        is_eager: bool,
    ) -> "Stopping":
        """Takes note of a step from the loss `before`, which predicted this decrease.

        `is_eager` says that a test is cheap, and finishes the solve with a Newton step.
        """
        eps, gain = float(jnp.finfo(loss.dtype).eps), before - loss
        is_flat = jnp.abs(gain) <= 4 * eps * jnp.abs(loss)
        # An offset in the loss hides gains that the gradient still shows.
        scale = jnp.clip(self.first_loss - loss, eps**0.5 * jnp.abs(loss), jnp.abs(loss))
        weight = jnp.where((predicted > 0) & (predicted <= eps * scale), _PATIENCE // 2, 1)
        stalls = jnp.where(is_flat | (self.stalls < 0), self.stalls + weight, 0)
        slow = jnp.zeros_like(self.slow_steps)
        if limits.value_rtol is not None:
            is_slow = (gain >= 0) & (gain <= algebra.setting(limits.value_rtol, loss) * abs(loss))
            slow = jnp.where(is_slow & ~failed, self.slow_steps + 1, 0)
        is_close = (predicted > 0) & (jnp.maximum(predicted, gain) <= eps**0.5 * scale)
        stalls = jnp.where((failed | (is_close & is_eager)) & (stalls >= 0), _PATIENCE, stalls)
        return self._replace(slow_steps=slow, stalls=stalls.astype(jnp.int32))

    def has_stalled(self) -> jax.Array:
        """Whether the solver has no more to gain."""
        return self.stalls >= _PATIENCE

    def is_met(self, limits: Limits, gradient: jax.Array) -> jax.Array:
        """Whether a tolerance that the user gave is met."""
        met = self.slow_steps >= _SLOW_STEPS
        if limits.gradient_rtol is not None:
            met |= gradient <= algebra.setting(limits.gradient_rtol, gradient) * self.first_gradient
        return met
