"""What a built-in knows of itself: its settings, and whether it has been edited."""

import dataclasses
import inspect

import jax.numpy as jnp
import pytest

import funnet as fn
from support import scale
from table import CASES


def unedited(layer):
    return layer.made_by and layer.made_by.__name__


def test_settings_are_the_arguments_by_name_with_their_defaults():
    assert fn.max_pool2d(3, padding="same").settings == {"window": 3, "stride": None, "padding": "same"}
    assert fn.relu().settings == fn.flatten().settings == {}
    assert fn.repeat(block := fn.tanh(), 3).settings == {"layer": block, "times": 3, "side": False}


def test_every_built_in_has_all_its_arguments_and_its_mark():
    built = {case.layer.name: case.layer for case in CASES.values()}
    for name in built.keys() - {"swap_backward", "swap_cache", "tap", "graph", "multiply", "lora"}:
        assert list(built[name].settings) == list(inspect.signature(getattr(fn, name)).parameters)
        assert unedited(built[name]) == name


def test_settings_are_read_only():
    window = [2, 3]
    layer = fn.avg_pool2d(window)
    window[0] = 5
    assert layer.settings["window"] == (2, 3)
    with pytest.raises(TypeError):
        layer.settings["window"] = 4
    with pytest.raises(TypeError):
        fn.connect(pool=layer).settings["named"]["pool"] = None


def test_a_user_s_layer_has_only_the_settings_that_it_is_given_and_no_mark():
    assert scale().settings == fn.Layer(*fn.dense(2)).settings == {}
    own = fn.Layer(*fn.dense(2), name="dense", settings={"features": 2})
    assert (own.settings, unedited(own)) == ({"features": 2}, None)
    assert unedited(fn.activation(jnp.sin, jnp.cos, name="relu")) == "activation"


@pytest.mark.parametrize("field", ["init", "forward", "backward", "plain", "settings"])
def test_any_replaced_function_clears_the_mark(field):
    for layer in fn.conv1d(2, 3), fn.residual(fn.tanh()):
        change = {field: getattr(layer, field)}
        assert unedited(layer.replace(**change)) is unedited(dataclasses.replace(layer, **change)) is None
        assert layer.replace(**change).settings == layer.settings


def test_a_new_name_or_a_rebuild_keeps_the_mark_and_a_rule_clears_it():
    assert unedited(fn.dense(2).replace(name="head")) == "dense"
    net = fn.bidirectional(fn.repeat(fn.relu(), 2).replace(name="block"))
    ruled = fn.swap_backward(net, lambda weights, seen, dy: (dy, ()), name="relu")
    block = ruled["backward"]
    assert [unedited(layer) for layer in (ruled, block, block[""])] == ["bidirectional", "repeat", None]
    assert ruled.settings["reverse"] is block and block.settings["layer"] is block[""]
