"""`repeat` with a side input, and the other parts of a mixture of experts. Gradients are in the table too."""

import jax
import jax.numpy as jnp
import optax
import pytest

import funnet as fn
from cases import both, normal
from support import KEY, MODES, arguments, assert_same

READER = fn.wire(lambda x, read: x[0] + read(*x), read=fn.attention(2))


@pytest.mark.parametrize("form", [lambda net: net, fn.native])
@pytest.mark.parametrize("block", [READER, fn.recompute(READER)])
def test_the_side_input_is_not_kept_for_each_block_even_when_it_is_padded(block, form):
    """The memory has 11 features, which nothing that is made with a block's weights has."""
    net = form(fn.repeat(block, 7, side=True))
    x = jnp.ones((2, 3, 4)), fn.Padded(jnp.ones((2, 5, 11)), jnp.ones((2, 5), bool))
    cache = jax.eval_shape(net.forward, jax.eval_shape(net.init, KEY, x), x, MODES["training"])[1]
    assert {leaf.shape for leaf in jax.tree.leaves(cache) if 11 in leaf.shape} == {(2, 5, 11)}


def test_a_missing_side_input_is_named():
    with pytest.raises(
        fn.LayerError, match=r"layer stack \(repeat\): with side=True, the input must be the pair"
    ):
        fn.connect(stack=fn.repeat(READER, 2, side=True)).init(KEY, jnp.ones((2, 3, 4)))


def test_a_penalty_and_a_tap_on_the_side_input_count_in_every_block():
    block = fn.wire(lambda x, cost: x[0] + cost(x[1]), cost=fn.penalty(lambda side: (side**2).sum(1)))
    net = fn.tap(fn.repeat(block, 3, side=True), lambda w, seen, dy: seen.x, path="cost")
    weights, (x, side), _ = arguments(net, both(normal(4, 2), normal(4, 2)))
    found = fn.backprop(net, fn.loss(lambda y, _: y))(weights, (x, side), None, fn.INFERENCE)
    assert_same(found.penalties["penalty"], 3 * (side**2).sum() / 4, 1e-5)
    assert_same((found.dx[1], found.taps["cost"]), (3 * (1 + 2 * side) / 4, jnp.stack([side] * 3)), 1e-5)


@pytest.mark.slow
def test_updates_in_the_backward_pass_give_the_same_run():
    net = fn.parallel(fn.identity(), fn.dense(4)) >> fn.repeat(READER, 3, side=True)
    weights, x, target = arguments(net, both(normal(8, 3, 4), normal(8, 5, 2)), gain=0.3)
    recipe = dict(loss=fn.sum_of_squares(), optimizer=optax.sgd(0.01, 0.9), batch_size=4, epochs=2, key=KEY)
    early, late = (
        fn.train(net, weights, (x, target), **recipe, update_in_backward=it) for it in (True, False)
    )
    assert_same(early.weights, late.weights, 1e-5)


@pytest.mark.slow
def test_each_example_s_gradient_of_a_learned_bias_needs_one_bias_for_each_example():
    def biased(batch_of):
        bias = fn.lift(
            lambda w, x, mode: jnp.broadcast_to(w, (batch_of(x), 2, 3, 3)),
            lambda key, x: jnp.zeros((1, 2, 3, 3)),
        )
        return fn.wire(lambda x, bias, mix: mix(x, x, x, bias(x)), bias=bias, mix=fn.dot_product_attention())

    given, loss = (*arguments(biased(len), normal(2, 3, 2, 4)), fn.INFERENCE), fn.sum_of_squares()
    each = fn.backprop(biased(len), loss, per_example=True)(*given).grads["bias"]
    norms = fn.statistics(biased(len), loss)(*given).norms
    assert_same(norms, jnp.linalg.norm(each.reshape(2, -1), axis=1), 1e-4)
    with pytest.raises(fn.LayerError, match="gradient of bias is not the mean of the examples' own"):
        fn.statistics(biased(lambda x: 1), loss)(*given)


def balance(shares):
    return (shares.mean(axis=0) ** 2).sum()


def test_a_penalty_on_the_whole_batch_is_added_once():
    net = fn.dense(3) >> fn.softmax() >> fn.penalty(balance, name="balance", whole_batch=True)
    weights, x, target = arguments(net, normal(5, 4))

    def objective(weights):
        shares = jax.nn.softmax(x @ weights[0]["kernel"] + weights[0]["bias"][None])
        return ((shares - target) ** 2).sum() / 10 + balance(shares)

    found = fn.backprop(net, fn.sum_of_squares())(weights, x, target, fn.INFERENCE)
    assert_same((found.loss, found.grads), jax.value_and_grad(objective)(weights), 1e-6)
    with pytest.raises(fn.LayerError, match=r"layer 2 .*example"):
        fn.statistics(net, fn.sum_of_squares())(weights, x, target, fn.INFERENCE)
    with pytest.raises(fn.LayerError, match="with whole_batch=True it must give one float"):
        fn.penalty(jnp.sin, whole_batch=True)((), x)


def test_each_expert_gets_an_adapter_of_its_own():
    def mixed(weights, x, mode):
        return jnp.einsum("ne,ni,eio->no", jax.nn.softmax(x[:, :3]), x, weights["kernel"])

    base = fn.repeat(fn.connect(experts=fn.lift(mixed, lambda key, x: {"kernel": jnp.ones((3, 5, 5))})), 4)
    weights, x, dy = arguments(base, normal(6, 5), gain=0.4)
    net, start = fn.lora(base, weights, rank=2, key=KEY, experts="experts")
    own = jax.tree.map(lambda a: jax.random.normal(KEY, a.shape) / 3, start["adapters"])
    assert jax.tree.map(jnp.shape, own) == {"experts/kernel": {"down": (4, 3, 5, 2), "up": (4, 3, 2, 5)}}

    def merged(own):
        return {
            "experts": {"kernel": weights["experts"]["kernel"] + jnp.matmul(*own["experts/kernel"].values())}
        }

    given = start | {"adapters": own}
    _, grads = net.backward(given, net.forward(given, x, fn.INFERENCE)[1], dy)
    assert_same(grads["adapters"], jax.grad(lambda own: (base(merged(own), x) * dy).sum())(own), 1e-5)
    assert_same(fn.merge_lora(net, given), merged(own), 1e-6)
    with pytest.raises(ValueError, match="matches no chosen kernel of the shape"):
        fn.lora(fn.dense(2), fn.dense(2).init(KEY, x), rank=1, key=KEY, experts="")


def test_the_reports_show_the_block_once_and_find_no_fault():
    net, x = fn.repeat(READER, 3, side=True), (jnp.ones((2, 3, 4)), jnp.ones((2, 5, 3)))
    assert [row.name for row in fn.summary(net, x).rows].count("attention") == 1
    assert not fn.check(net, x).faults
