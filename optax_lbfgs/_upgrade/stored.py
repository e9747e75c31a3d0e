"""Fills a template from the nested dictionaries and lists that Flax and Orbax read."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from optax_lbfgs._tree.algebra import Tree

Migrate = Callable[[dict[str, Any], Any], dict[str, Any]]


def filled(stored: Any, template: Tree, path: str, migrate: Migrate | None = None) -> Tree:
    """`migrate` may change the stored fields of each node, and sees its template."""
    if not jax.tree.leaves(template):
        return template
    if jax.tree_util.treedef_is_leaf(jax.tree.structure(template)):
        return _leaf(stored, template, path)
    nodes, structure = jax.tree.flatten_with_path(template, lambda x: x is not template)
    fields = migrate(children(stored), template) if migrate else children(stored)
    if hasattr(template, "unbox") and not fields:  # Flax stores a box as its content.
        fields = {"value": stored}

    def child(key: Any, node: Tree) -> Tree:
        name = jax.tree_util.keystr(key, simple=True)
        if name not in fields and jax.tree.leaves(node):
            raise ValueError(
                f"The stored {path} has no {name}: it is of another optimizer or model."
            )
        return filled(fields.get(name), node, f"{path}.{name}", migrate)

    return jax.tree.unflatten(structure, [child(*item) for item in nodes])


def children(node: Any) -> dict[str, Any]:
    """A node's children by name. Flax stores a sequence as a dictionary, and Orbax as a list."""
    if isinstance(node, Mapping):
        return {str(key): value for key, value in node.items()}
    if node is None or jax.tree_util.treedef_is_leaf(jax.tree.structure(node)):
        return {}
    found = jax.tree.leaves_with_path(node, lambda x: x is not node)
    return {jax.tree_util.keystr(key, simple=True): value for key, value in found}


def _leaf(stored: Any, template: Any, path: str) -> Any:
    if not hasattr(template, "dtype"):
        return template if stored is None else stored
    if (
        getattr(stored, "shape", None if stored is None or children(stored) else ())
        != template.shape
    ):
        raise ValueError(
            f"The stored {path} is no array of shape {template.shape}: it is of another optimizer "
            "or model, or has other settings."
        )
    array = jnp.array(stored, template.dtype)
    return jax.device_put(array, template.sharding) if _is_placed(template) else array


def _is_placed(leaf: Any) -> bool:
    return isinstance(getattr(leaf, "sharding", None), jax.sharding.NamedSharding)
