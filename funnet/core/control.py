"""JAX's loops and branches, in a form that leaves no compiled code behind when it runs outside `jit`.

There, `lax.scan` compiles its body anew on each call, and JAX keeps thousands of those programs. So about a
thousand plain calls of an LSTM would use up the memory maps that Linux allows a process. The code of a jitted
function goes when the function does, so outside `jit` each call gets a jitted function of its own.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from funnet.core.tracers import is_traced


def _leaving_no_code(control: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **named: Any) -> Any:
        is_under_jit = is_traced(())
        if is_under_jit or jax.config.jax_disable_jit:  # type: ignore[attr-defined, unused-ignore]
            return control(*args, **named)
        program, like = jax.make_jaxpr(lambda: control(*args, **named), return_shape=True)()
        # The arrays that it reads go in as arguments. Otherwise they would be compiled into the code.
        results = jax.jit(partial(jax.core.eval_jaxpr, program.jaxpr))(program.consts)
        return jax.tree.unflatten(jax.tree.structure(like), results)

    return run


scan = _leaving_no_code(jax.lax.scan)
map_in_turn = _leaving_no_code(jax.lax.map)
cond = _leaving_no_code(jax.lax.cond)
