"""The shape of the source: which way imports point, what they load, and where autodiff may appear."""

import ast
import functools
import graphlib
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import funnet as fn
from support import MODES, arguments, by_hand
from table import CASES, CODE_PATHS

SOURCE = Path(fn.__file__).parent
MODULES = {path.relative_to(SOURCE).with_suffix("").as_posix(): path for path in SOURCE.rglob("*.py")}

# Each package may import those before it.
PACKAGES = """
    utils core ops validation layers graph combinators transforms inspect gradcheck io trainer datasets models
    __init__ cli __main__
""".split()  # noqa: SIM905
AUTODIFF = {
    *("grad", "value_and_grad", "vjp", "jvp", "linearize", "linear_transpose"),
    *("jacobian", "jacfwd", "jacrev", "hessian", "fwd_and_bwd"),
}


@functools.cache
def nodes(module):
    return list(ast.walk(ast.parse(MODULES[module].read_text("utf-8"))))


def imports(module):
    """Every dotted name that a module imports, inside functions too."""
    for node in nodes(module):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def package(name):
    """The part of funnet that a dotted name is from."""
    first = [*name.split("."), ""][1]
    return first if first in PACKAGES else "__init__"


def test_imports_point_toward_the_core():
    wrong = [
        f"{module} imports {name}"
        for module in MODULES
        for name in imports(module)
        if name.split(".")[0] == "funnet"
        and PACKAGES.index(package(name)) > PACKAGES.index(module.split("/")[0])
    ]
    assert wrong == []


def test_no_import_leads_in_a_circle():
    def modules_used(module):
        for name in imports(module):
            path = name.removeprefix("funnet.").replace(".", "/")
            if name.startswith("funnet.") and (found := {path, path.rpartition("/")[0]} & MODULES.keys()):
                yield max(found)

    graph = {module: set(modules_used(module)) for module in MODULES}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # It raises on a circle.
    assert order.index("core/layer") < order.index("core/chain")


@pytest.mark.parametrize(("name", "owner"), [("Run", "io/run"), ("platform_dependent", "ops/backend")])
def test_one_module_calls(name, owner):
    def calls_it(module):
        called = (ast.unparse(node.func) for node in nodes(module) if isinstance(node, ast.Call))
        return name in {function.rpartition(".")[2] for function in called}

    assert [module for module in MODULES if calls_it(module)] == [owner]


@pytest.mark.parametrize("folder", ["engine", "tutor"])
def test_the_checker_s_engine_and_tutor_see_only_arrays(folder):
    names = {
        name for module in MODULES if module.startswith(f"gradcheck/{folder}/") for name in imports(module)
    }
    own = (
        "funnet.gradcheck.engine",
        f"funnet.gradcheck.{folder}",
        "funnet.gradcheck.report",
        "funnet.utils.errors",
    )
    assert {name.split(".")[0] for name in names if not name.startswith(own)} - sys.stdlib_module_names == {
        "numpy"
    }


def test_no_layer_s_file_knows_padded():
    known = {name.rpartition(".")[2] for m in MODULES if m.startswith("layers/") for name in imports(m)}
    assert "guarded" in known and known.isdisjoint({"Padded", "is_padded", "with_padding"})


def test_only_the_public_api_of_jax_is_imported():
    names = (name for module in MODULES for name in imports(module) if name.startswith(("jax", "optax")))
    assert [name for name in names if "._" in name or name.startswith("jax.interpreters")] == []


@pytest.mark.slow
def test_importing_funnet_loads_no_library_that_jax_and_optax_do_not():
    script = (
        "import sys, jax, optax; before = set(sys.modules); import funnet; "
        "print(*{m if m == 'funnet.cli' else m.split('.')[0] for m in set(sys.modules) - before})"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert set(loaded.split()) - sys.stdlib_module_names <= {"funnet", "jax", "numpy"}


def test_three_modules_name_autodiff():
    """The first asks PyTorch. The second tells JAX how to differentiate a kernel, should a user ask."""

    def names_it(module):
        attributes = (node.attr for node in nodes(module) if isinstance(node, ast.Attribute))
        imported = (name.split(".")[-1] for name in imports(module) if name.startswith("jax"))
        return not AUTODIFF.isdisjoint([*attributes, *imported])

    assert sorted(filter(names_it, MODULES)) == [
        "gradcheck/subjects/pytorch",
        "ops/native",
        "transforms/automatic",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", CODE_PATHS)
def test_no_operation_of_a_backward_comes_from_autodiff(name, float64):
    """JAX labels each operation with the transformations that made it, however they were reached."""
    layer, _, draw, _ = CASES[name]
    program = jax.make_jaxpr(by_hand(layer, MODES["training"]))(*arguments(layer, draw))
    labels = program.pretty_print(name_stack=True)
    assert ("jvp(" in labels or "transpose(" in labels) == (layer.name in ("automatic", "lift"))
