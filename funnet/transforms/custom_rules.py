"""Autodiff of the function inside a `custom_vjp` or `custom_jvp`, in place of the rule written for it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun, primitives

from funnet.core import Tree


def without_custom_rules(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`function`, with the same values. JAX's own rules, such as that of `jax.nn.relu`, stay in it."""

    def bare(*args: Tree) -> Tree:
        program, like = jax.make_jaxpr(function, return_shape=True)(*args)
        results = jaxpr_as_fun(_stripped(program))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(like), results)

    return bare


def _stripped(value: Any) -> Any:
    """A traced program, or any other parameter of an operation, with plain calls in place of custom ones."""
    if type(value) is tuple and any(hasattr(each, "eqns") for each in value):
        return tuple(map(_stripped, value))  # The branches of a `cond`.
    if not hasattr(value, "eqns"):
        return value
    if getattr(value, "jaxpr", value) is not value:
        return value.replace(jaxpr=_stripped(value.jaxpr))
    return value.replace(eqns=list(map(_plain, value.eqns)))


def _plain(operation: Any) -> Any:
    name, params = operation.primitive.name, operation.params
    if name == "custom_vjp_call" or (name == "custom_jvp_call" and not _is_jaxs(params)):
        body = _stripped(params["call_jaxpr"])
        return operation.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": body})
    return operation.replace(params={key: _stripped(value) for key, value in params.items()})


def _is_jaxs(params: Any) -> bool:
    """Whether a `custom_jvp` is one of `jax.nn`, or has its rule beside it in JAX's source."""
    function, rule = (
        Path(each.debug_info.func_filename or "")
        for each in (params["call_jaxpr"].jaxpr, params["jvp_jaxpr_fun"])
    )
    return rule.is_relative_to(Path(jax.__file__).parent) and (
        function == rule or function.parent.name == "nn"
    )
