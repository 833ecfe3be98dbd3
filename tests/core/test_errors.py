"""Bad input to layers gets an error that names the cause, and the path of the layer."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funnet as fn
from support import KEY, fan, scale, stack

X, IMAGES = jnp.ones((4, 3)), jnp.ones((2, 5, 6, 3))


def fails(path, *fragments):
    def check(error):
        return error.path == path and all(fragment in str(error) for fragment in (path or "", *fragments))

    return pytest.raises(fn.LayerError, check=check)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: fn.dropout(-0.1), "rate must be at least 0 and less than 1, not -0.1"),
        (lambda: fn.dropout(1), "less than 1, not 1"),
        (lambda: fn.dropout(float("nan")), "not nan"),
        (lambda: fn.dropout("0.5"), "not '0.5'"),
        (lambda: fn.dense(0), "features must be a whole number, 1 or more, not 0"),
        (lambda: fn.dense(2.5), "not 2.5"),
        (lambda: fn.dense(784, 256), "the input's width is inferred"),
        (lambda: fn.dense(2, kernel_init="he"), "kernel_init must be a function"),
        (lambda: fn.conv2d(4, (3, 3, 3)), "window must be an int or 2 ints"),
        (lambda: fn.conv2d(4, 3, stride=0), "stride must be a whole number"),
        (lambda: fn.conv2d(4, 3, dilation=(1, -1)), "dilation must be a whole number"),
        (lambda: fn.conv2d(4, 3, padding="full"), "padding must be 'valid', 'same'"),
        (lambda: fn.conv2d(4, 3, padding=-1), "padding must be a whole number, 0 or more"),
        (lambda: fn.conv2d(4, 3, padding=((1, 2, 3), 1)), "(low, high) pair"),
        (lambda: fn.conv2d(4, 3, groups=3), "groups (3) must divide its features (4)"),
        (lambda: fn.max_pool2d(2, stride=0), "stride must be a whole number"),
        (lambda: fn.reshape((-1, -1)), "only one of reshape's sizes may be -1"),
        (lambda: fn.reshape((0, 2)), "must be a whole number"),
        (lambda: fn.activation(jnp.sin, None), "two functions"),
        (lambda: fn.connect(fn.relu(), head=fn.relu()), "by position or by name, not both"),
        (lambda: fn.connect(**{"a/b": fn.relu()}), "without '/'"),
        (
            lambda: fn.connect(fn.dense(1), fn.relu),
            "part 1 of connect must be a Layer, but is the function relu",
        ),
        (lambda: fn.dense(1) >> fn.relu, "did you mean relu()?"),
        (lambda: fn.relu >> fn.dense(1), "did you mean relu()?"),
        (lambda: fn.Layer(None, *list(scale())[1:]), "init must be a function"),
        (lambda: fn.Layer(*scale(), parts={0: scale()}), "needs rebuild"),
        (lambda: fn.connect(scale()).replace(parts={0: fn.relu()}), "layer.rebuild(parts)"),
        (lambda: fn.rewrite(fn.connect(scale()), lambda path, layer: None), "returns at '0' must be a Layer"),
        (lambda: fn.max_pool2d(2, padding=2), "must be smaller than its window"),
        (lambda: fn.connect(fn.max_pool2d(6)).init(KEY, IMAGES), "window spans (6, 6)"),
        (lambda: fn.dense(2, kernel_init=jax.nn.initializers.he_normal), "did you mean he_normal()?"),
        (lambda: fn.dense(1) >> jax.nn.relu, "or else make one of it"),
        (lambda: (fn.relu() >> fn.relu())[:1], "no slices"),
        (lambda: fn.dense(1).init(X, KEY), "jax.random.key(0)"),
        (lambda: fn.update_state(fn.State(jnp.zeros((), int)), jnp.ones(())), "must be a float array"),
        (lambda: fn.load("weights", fn.relu()), "weights must be arrays, as from net.init, not a Layer"),
        (lambda: fn.connect(fn.relu()).backward(((),), (X,), X), "that this network's forward made"),
        (lambda: fn.dense(1)(X), "call layer(weights, x)"),
        (lambda: fn.Layer(*scale(), settings=[1]), "settings must be a dict of values by name"),
        (lambda: fn.training(0), "jax.random.key(0)"),
        (lambda: fn.dense(1).init(0, X), "jax.random.key(0)"),
        (lambda: fn.connect(fn.dense(1)).init(KEY, (4, 3)), "jax.ShapeDtypeStruct"),
    ],
)
def test_bad_arguments(make, cause):
    with pytest.raises((ValueError, TypeError), match=re.escape(cause)):
        make()


@pytest.mark.parametrize(
    ("layer", "x", "fragments"),
    [
        (
            fn.conv2d(2, 3),
            IMAGES[..., 0],
            ["(conv2d)", "(batch, height, width, channels)", "(2, 5, 6)", "reshape"],
        ),
        (fn.max_pool2d(2), X, ["(max_pool2d)", "(batch, height, width, channels)", "(4, 3)"]),
        (fn.dense(2), X[0], ["(batch, ..., features)", "(3,)"]),
        (fn.conv2d(2, (3, 7)), IMAGES, ["window spans (3, 7)", "(5, 6)", "smaller window"]),
        (fn.conv2d(2, 3, dilation=3), IMAGES, ["window spans (7, 7)"]),
        (fn.max_pool2d(6), IMAGES, ["window spans (6, 6)", "(5, 6)"]),
        (fn.conv2d(2, 3, groups=2), IMAGES, ["groups (2) must divide the channels"]),
        (fn.reshape((2, -1)), X, ["(4, 3) has 3 values an example", "(2, -1)"]),
        (fn.dense(2), X.astype("uint8"), ["must be floats", "uint8", "astype"]),
        (fn.relu(), (X, X), ["one array", "tuple"]),
        (fn.activation(jnp.sum, jnp.cos), X, ["f must be elementwise"]),
        (scale().replace(forward=lambda w, x, mode: x), X[:2], ["forward must return the pair (y, cache)"]),
    ],
)
def test_a_mismatch_fails_at_init_with_its_path(layer, x, fragments):
    net = fn.connect(encoder=fn.identity() >> fn.identity() >> layer)
    with fails("encoder/2", *fragments):
        net.init(KEY, x)
    with fails("encoder/2", *fragments):
        fn.summary(net, x)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_weights_of_another_network(transform):
    net = fn.connect(body=fn.dense(5) >> fn.relu(), head=fn.dense(2))

    def run(**parts):
        transform(net)(fn.connect(**parts).init(KEY, X), X)

    with fails("body/0", "kernel has shape (3, 7) instead of (3, 5)", "this network's init"):
        run(body=fn.dense(7) >> fn.relu(), head=fn.dense(2))
    with fails("head", "bias is missing"):
        run(body=net["body"], head=fn.dense(2, bias=False))
    with fails("body/1", "has no weights"):
        run(body=fn.dense(5) >> fn.dense(5), head=fn.dense(2))
    with fails("body", "a tuple of 2", "not a tuple of 3"):
        run(body=net["body"] >> fn.relu(), head=fn.dense(2))
    with fails("", "['body', 'head']", "['body']"):
        run(body=net["body"])


def test_an_input_of_another_width():
    net = fn.relu() >> fn.dense(5)
    with fails("1", "input of shape (4, 2)", "(3, 5) instead of (2, 5)"):
        net(net.init(KEY, X), X[:, :2])


def test_paths_lead_through_a_users_combinators_and_a_layer_used_twice():
    shared = fn.dense(3)
    net = fn.connect(fan(a=shared, b=stack(fn.relu() >> shared, 2)))
    weights = net.init(KEY, X)
    del weights[0]["b"][1]["bias"]
    with fails("0/b/1", "bias is missing"):
        net(weights, X)
    with fails("b/1", "bias is missing"):
        fn.predict(net[0], weights[0], X)


def test_a_users_layer_is_located_and_its_own_error_is_the_cause():
    net = fn.relu() >> scale()
    with fails("1", "(scale)", "float32(3,)", "float32(4, 2)") as caught:
        net(net.init(KEY, X), X[:, :2])
    assert isinstance(caught.value.__cause__, TypeError)


def test_other_exceptions_pass_untouched():
    net = fn.connect(scale().replace(init=lambda key, x: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        net.init(KEY, X)


def test_a_dy_that_would_broadcast():
    net = fn.dense(3) >> fn.tanh()
    weights = net.init(KEY, X)
    with fails("1", "dy must have the output's shape (4, 3)", "(1, 3)"):
        net.backward(weights, net.forward(weights, X, fn.INFERENCE)[1], X[:1])


def test_a_bad_mode():
    net = fn.connect(fn.dropout(0.5))
    with fails("", "fn.training(key)"):
        net(((),), X, KEY)
    with fails("0", "needs a key"):
        net(((),), X, fn.Mode(True))


def test_backprop_refuses_gradients_that_would_broadcast():
    net = fn.connect(part=scale().replace(backward=lambda w, x, dy: (dy, {"gain": dy * x})))
    with pytest.raises(fn.LayerError, match=re.escape("part/gain has shape (4, 3) instead of (3,)")):
        fn.backprop(net, fn.sum_of_squares())(net.init(KEY, X), X, np.ones((4, 3)), fn.INFERENCE)


@pytest.mark.parametrize(
    "backward",
    [lambda w, x, dy: (dy[:1], w), lambda w, x, dy: (None, w), lambda w, x, dy: (w, dy)],
    ids=["broadcasts", "none", "swapped"],
)
def test_a_wrong_dx_names_the_layer_that_made_it(backward):
    bad = scale().replace(backward=backward, name="bad")
    for path, net in ("body/1", fn.connect(body=scale() >> bad)), ("", bad):
        with fails(path, "bad", "dx of the input's shape (4, 3)"):
            fn.backprop(net, fn.sum_of_squares())(net.init(KEY, X), X, X, fn.INFERENCE)


def test_logits_are_not_probabilities():
    net, loss, data = fn.dense(3), fn.categorical_cross_entropy(), (X, np.zeros(4, int))
    weights = {"kernel": -jnp.eye(3), "bias": jnp.zeros(3)}
    found = jax.jit(fn.backprop(net, loss))(weights, *data, fn.INFERENCE)
    assert np.isnan(found.loss)
    assert np.isnan(found.grads["bias"]).all()
    with fails("", "holds -1", "softmax_cross_entropy"):
        fn.mean_loss(net, weights, data, loss)
    with fails("", "holds -1", "softmax_cross_entropy"):
        fn.train(net, weights, data, loss=loss, optimizer=optax.sgd(1), batch_size=2, epochs=1, key=KEY)


def test_a_run_is_not_its_weights():
    net = fn.dense(3)
    recipe = {"loss": fn.sum_of_squares(), "optimizer": optax.sgd(1), "batch_size": 4, "key": KEY}
    run = fn.train(net, net.init(KEY, X), (X, X), epochs=1, **recipe)
    with pytest.raises(TypeError, match=re.escape("pass its .weights")):
        fn.predict(net, run, X)
    with pytest.raises(TypeError, match=re.escape("pass its .weights")):
        fn.train(net, run, (X, X), epochs=1, **recipe)
    with pytest.raises(TypeError, match="resume must be the run"):
        fn.train(net, run.weights, (X, X), epochs=2, resume=run.weights, **recipe)
