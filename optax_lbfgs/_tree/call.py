"""The arguments of one `update` call, checked and put in the form that the engine uses."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree

_OWN_KEYWORDS = ("value", "grad", "value_fn", "full_params", "hessian_product")


def trainable(params: Tree) -> Tree:
    """The parameters as arrays, with None for empty ones, which Orbax could not store."""

    def convert(path: Any, leaf: Any) -> jax.Array | None:
        is_number = hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)
        if not (is_number and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)):
            kind = getattr(leaf, "dtype", type(leaf).__name__)
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} has type {kind}, but parameters must be "
                "floating-point or complex, not integer or anything else. Cast it, or take it out "
                "of params. For init and update, optax.masked hides it, and in Equinox so does "
                "eqx.filter(model, eqx.is_inexact_array)."
            )
        return jnp.asarray(leaf) if jnp.size(leaf) else None

    return jax.tree.map_with_path(convert, params)


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


class Call:
    """One call of `update`.

    Attributes:
        params: The trainable parameters.
        updates: The incoming updates, in the parameters' structure and types.
    """

    def __init__(self, updates: Tree, params: Tree, extra_args: Mapping[str, Any]) -> None:
        if params is None and jax.tree.leaves(updates):
            raise ValueError(
                "This optimizer needs the current parameters: call update(grads, state, params)."
            )
        self._given, self._extra_args = params, extra_args
        self.params = trainable(params)
        self.updates = self.narrow(updates)

    def narrow(self, tree: Tree) -> Tree:
        """A tree like the user's parameters, in the engine's form."""

        def convert(path: Any, param: Any, leaf: Any) -> Any:
            if _is_masked(param):
                return param
            if jnp.shape(leaf) != jnp.shape(param):
                raise ValueError(
                    f"params{jax.tree_util.keystr(path)} has shape {jnp.shape(param)}, but its "
                    f"gradient has shape {jnp.shape(leaf)}."
                )
            return jnp.asarray(leaf).astype(jax.typeof(param).dtype) if jnp.size(param) else None

        return jax.tree.map_with_path(convert, self._given, tree, is_leaf=_is_masked)

    def restore(self, tree: Tree, like: Tree) -> Tree:
        """A tree in the engine's form, with the structure, types and empty leaves of `like`."""
        leaves = iter(jax.tree.leaves(tree))
        return jax.tree.map(
            lambda x: next(leaves).astype(jax.typeof(x).dtype) if jnp.size(x) else x, like
        )

    def required(self, name: str) -> Any:
        """An extra keyword that the optimizer cannot do without."""
        if self._extra_args.get(name) is None:
            raise ValueError(
                f"This optimizer needs {name}: call update(grads, state, params, value=loss, "
                "grad=grads, value_fn=lambda params: loss_fn(params, batch)). Flax's TrainState "
                "forwards no keywords, so use the subclass in docs/frameworks.md."
            )
        return self._extra_args[name]

    def loss(self) -> Callable[[Tree], Any]:
        """The caller's `value_fn`, as a function of a tree in the engine's form.

        As in optax, it receives those extra keywords of `update` that it names.
        """
        value_fn = self.required("value_fn")
        parameters = list(inspect.signature(value_fn).parameters.values())[1:]
        names = [x.name for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
        keywords = {name: self._extra_args[name] for name in names if name in self._extra_args}
        filled = {*keywords, *getattr(value_fn, "keywords", ())}  # A `partial` has the latter.
        unfilled = [name for name in names if name not in filled]
        for given in self._extra_args.keys() - {*names, *_OWN_KEYWORDS}:
            if close := difflib.get_close_matches(given, unfilled, 1, cutoff=0.8):
                raise ValueError(
                    f"update got the keyword {given}, which value_fn does not take. Did you mean "
                    f"{close[0]}?"
                )
        complete = self._completion()
        return lambda params: value_fn(complete(self.restore(params, self._given)), **keywords)

    def _completion(self) -> Callable[[Tree], Tree]:
        """Puts back the parameters that `optax.masked` or `optax.partition` hid."""

        def is_partial(tree: Tree) -> bool:
            return any(map(_is_masked, jax.tree.leaves(tree, is_leaf=_is_masked)))

        if not is_partial(self._given):
            return lambda params: params
        full = self._extra_args.get("full_params")
        if full is None or is_partial(full):
            raise ValueError(
                "optax.masked or optax.partition hides some parameters (frozen ones, say) that "
                "value_fn needs. Pass them all as well: update(grads, state, params, "
                "value_fn=loss, full_params=params), with mask_compatible_extra_args off."
            )
        return lambda params: jax.tree.map(
            lambda part, whole: whole if _is_masked(part) else part,
            params,
            full,
            is_leaf=_is_masked,
        )

    def gradient_at(self, params: Tree) -> Tree:
        """The gradient of `value_fn`, conjugated as optax expects of updates."""
        return optax.tree.conj(jax.grad(self.loss())(algebra.cast_like(params, self.params)))

    def hessian_product(self) -> Callable[[Tree, Tree], Tree]:
        """Maps parameters and a vector to the Hessian of `value_fn` times it, or to what the
        caller's `hessian_product` gives."""
        if (given := self._extra_args.get("hessian_product")) is not None:
            return lambda *trees: self.narrow(given(*(self.restore(t, self._given) for t in trees)))
        self.loss()  # A missing loss is an error now, not when the first window closes.
        return lambda params, vector: algebra.derivative(self.gradient_at, params, vector)

    def gradient(self) -> Tree:
        """The gradient of `value_fn` here, untouched by earlier links of a chain.

        It is the caller's `grad`, if given. A complex one may or may not have been
        conjugated, and nothing tells which, so that is computed again.
        """
        grad = self._extra_args.get("grad")
        if grad is None or any(map(jnp.iscomplexobj, jax.tree.leaves(self.params))):
            return self.gradient_at(self.params)
        return self.narrow(grad)
