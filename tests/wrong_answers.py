"""The usual wrong answers to the course's exercises.

Each is a change to the model answer, as the right text, the wrong text, and words that the report must have.
"""

WRONG_ANSWERS = {
    "1.1": [
        ("-2 * x * jnp.exp(-(x**2))", "jnp.exp(-(x**2))", "a factor of -2 * x is missing"),
        ("-2 * x *", "2 * x *", "sign is flipped"),
        ("return -2 * x *", "-2 * x *", "is its return statement missing?"),
        ("x * jnp.exp", "x * __import__('math').exp", "write jnp in place of np or math"),
        ("x * jnp.exp", "x * __import__('numpy').exp", "write jnp in place of np or math"),
        ("-2 * x * jnp.exp(-(x**2))", "-2 * x + jnp.exp(-(x**2))", "formula is wrong"),
        ("-2 * x * jnp.exp(-(x**2))", "__import__('jax').grad(lambda x: bell(x).sum())(x)", "autodiff"),
    ],
    "1.2": [
        ("jnp.sin(x) + x * jnp.cos(x)", "x * jnp.cos(x)", "a term is missing"),
        ("jnp.sin(x) + x * jnp.cos(x)", "jnp.cos(x)", "by cos(x), which is not the derivative"),
    ],
    "1.3": [
        ("-a / b**2", "a / b**2", "sign is flipped"),
        ("-a / b**2", "-1 / b**2", "dx/1: a factor of x[0] is missing"),
        ("1 / b\n", "b\n", "dx/0"),
    ],
    "2.1": [
        ("return (da, db), ()", "return da, db", "it returns only dx"),
        ("da = ds + dp * b", "da = dp * b", "a term is missing"),
        ("ds = dy * p\n    dp = dy * s", "ds = dy * s\n    dp = dy * p", "formula is wrong"),
        ("ds = dy * p\n    dp = dy * s", "ds = p\n    dp = s", "does not depend on dy"),
    ],
    "2.2": [
        ("y * (1 - y)", "x * (1 - x)", "needs the output and was given the input"),
        ("dy * y * (1 - y)", "y * (1 - y)", "does not depend on dy"),
        ("dy * y * (1 - y), ()", "dy * y * (1 - y)", "a layer without weights returns dx, ()"),
    ],
    "2.3": [
        ("diamond_cache, dh)", "diamond_cache, dy)", "a factor of y * (1 - y) is missing"),
        ("return dx, ()", "return dh, ()", "wrong structure"),
        (
            "sigmoid.backward((), sigmoid_cache, dy)\n    dx, _ = diamond.backward((), diamond_cache, dh)",
            "diamond.backward((), diamond_cache, dy)\n    dx, _ = sigmoid.backward((), sigmoid_cache, dh)",
            "backward: it raised",
        ),
    ],
    "3.1": [
        ("dy.sum(axis=0)", "dy.mean(axis=0)", "a mean where a sum belongs"),
        ("dy.sum(axis=0)", "dy", "shape"),
        ("x.T @ dy", "dy.T @ x", "transposed"),
        ('dy @ weights["kernel"].T', 'dy @ weights["kernel"]', "backward: it raised"),
        (' + weights["bias"], x', ", x", "found with other values of bias"),
    ],
    "3.2": [
        ("jnp.where(x > 0, dy, 0)", "dy", "passed on unchanged"),
        ("x > 0", "dy > 0", "not linear in dy"),
        ("x > 0", "x < 0", "by (x < 0), but the derivative is (y > 0)"),
        ("jnp.where(x > 0, dy, 0)", "dy * jnp.maximum(x, 0)", "by y, but the derivative is (y > 0)"),
        ("jnp.where(x > 0, dy, 0)", "dy if x > 0 else 0 * dy", "jnp.where in place of if"),
        ("jnp.where(x > 0, dy, 0)", "jnp.where(x > 0, 1, 0)", "was it multiplied by dy?"),
    ],
    "4.1": [
        ("p * (dy - shared)", "dy * p * (1 - p)", "leaves out the cross terms"),
        ("(dy * p).sum(axis=1", "(dy * p).sum(axis=0", "leak into each other"),
        ("dy - shared", "dy + shared", "wrong sign"),
    ],
    "4.2": [
        ("(p - one_hot)", "(one_hot - p)", "sign is flipped"),
        ("(p - one_hot)", "p", "- target)"),
        ("(p - one_hot)", "(p - one_hot) / len(p)", "batch size"),
        ("dy[:, None] * (p - one_hot)", "p - one_hot", "does not depend on dy"),
        ("logits - logits.max(axis=1, keepdims=True)", "logits", "an overflow in exp"),
        ("jnp.log(total) -", "jnp.log(total[:, None]) -", "a column was broadcast against a row"),
    ],
    "5.1": [
        ("dx[i + k] +=", "dx[i + k] =", "keeps the gradient of only one"),
        ("dkernel[k] +=", "dkernel[k] =", "keeps the gradient of only one"),
        ("dy[i] * kernel[k]", "dy[i] * kernel[-1 - k]", "mirrored"),
    ],
    "5.2": [
        ("].add(dy @", "].set(dy @", "keeps the gradient of only one"),
        ("dy @ kernel[i, j].T", "dy @ kernel[2 - i, 2 - j].T", "mirrored"),
        ("dy_rows.sum(axis=0)", "dy_rows.mean(axis=0)", "a mean where a sum belongs"),
    ],
    "5.3": [
        ("dy[..., None] * winners", "dy[..., None] * jnp.ones_like(winners)", "inputs that were not chosen"),
        (
            "dy[..., None] * winners",
            "dy[..., None] * jnp.ones_like(winners) / 4",
            "inputs that were not chosen",
        ),
        (
            "jax.nn.one_hot(to_windows(x).argmax(axis=-1), 4)",
            "to_windows(x) == to_windows(x).max(axis=-1, keepdims=True)",
            "tie",
        ),
    ],
    "5.4": [
        ("dy.reshape(x.shape)", "dy", "shape"),
        ("dy.reshape(x.shape)", "dy.T.reshape(x.shape)", "wrong places"),
    ],
    "5.5": [
        ("x > 0", "x < 0", "layer 1 (relu)"),
        ("dy.sum(axis=0)", "dy.mean(axis=0)", "layer 4 (dense)"),
        ("logits.shape[1]", "3", "FAULT in softmax_cross_entropy: forward"),
        ("(p - one_hot)", "(one_hot - p)", "sign is flipped"),
    ],
    "6.1": [
        ("1 / (1 + jnp.exp(-x))", "jnp.exp(x) / (1 + jnp.exp(x))", "NaN"),
        ("1 / (1 + jnp.exp(-x))", "1 / (1 + jnp.exp(x))", "but the derivative is (1 - exp(-y))"),
    ],
    "6.2": [
        ("(dy - mean(dy) - y * mean(dy * y)) / s", "dy / s", "leaves out the cross terms"),
        ("dy - mean(dy) - y", "dy - y", "as a mean would"),
        ("mean(dy * y)) / s", "mean(dy * y))", "halving x"),
    ],
    "6.3": [
        ("jnp.where(winner == corner, dy, 0)", "dy / 4", "inputs that were not chosen"),
        ("for corner in range(4)", "for corner in (0, 2, 1, 3)", "wrong places"),
    ],
    "7.1": [
        ("dy * factor, ()", "dy, ()", "in training only: dx: it is dy, passed on unchanged"),
        (
            "dy * factor, ()",
            "dy * (factor > 0), ()",
            "in training only: dx: off by a constant factor: it is 0.75",
        ),
        (
            "dy * factor, ()",
            "dy * (factor > 0) / (1 - RATE), ()",
            "in inference only: dx: off by a constant factor",
        ),
        ("dy * factor, ()", "dy * draw_mask(key, dy.shape) / (1 - RATE), ()", "keep that mask in the cache"),
        (" / (1 - RATE)\n    return x", "\n    return x", "in training only: y: off by a constant factor"),
        ("if mode.training:", "if True:", "draw only if mode.training"),
    ],
    "7.2": [
        ("dy - dy.mean(axis=0)", "dy", "passed on unchanged"),
        ("dy - dy.mean(axis=0)", "dy * (1 - 1 / len(dy))", "leaves out the cross terms"),
        ("dy - dy.mean(axis=0)", "dy - dy.sum(axis=0)", "are 6 times the right ones"),
        ("dy - dy.mean(axis=0)", "dy + dy.mean(axis=0)", "have the wrong sign"),
        ("dy - dy.mean(axis=0)", "dy - dy.mean(axis=1, keepdims=True)", "along axis 1"),
    ],
    "7.3": [
        ("dc - dc.mean(axis=0)", "dz / s", "leaves out the cross terms"),
        ("dc - dc.mean(axis=0)", "dc", "as a mean would"),
        ("dz / s + ds * z / len(dy)", "dz / s", "path through the variance"),
        ("ds * z / len(dy)", "ds * z", "path through the variance"),
        ("ds = -(dz", "ds = (dz", "path through the variance"),
        ('dz = dy * weights["scale"]', "dz = dy", "a factor of scale is missing"),
        ("(dy * z).sum(axis=0)", "(dy * z).mean(axis=0)", "a mean where a sum belongs"),
    ],
    "8.1": [
        ("dy[:, t] + sent", "dy[:, t]", "passed on unchanged"),
        ("reversed(range(dy.shape[1]))", "range(dy.shape[1])", "from the last step to the first"),
        ("ddecay +=", "ddecay =", "a loop has = for +="),
        ('sent = weights["decay"] * dh', "sent = dh", "sends to the step before"),
        ('sent = weights["decay"] * dh', 'sent = weights["decay"] * dy[:, t]', "goes back only one step"),
        ("(dh * before[:, t])", "(dy[:, t] * before[:, t])", "grads/decay"),
    ],
    "8.2": [
        ("dy[:, t] + sent", "dy[:, t]", "nothing goes back along axis 1"),
        ("reversed(range(x.shape[1]))", "range(x.shape[1])", "from the last step to the first"),
        ('da @ weights["hidden_kernel"].T', 'da @ weights["hidden_kernel"]', "sends to the step before"),
        ('da @ weights["hidden_kernel"].T', 'dh @ weights["hidden_kernel"].T', "sends to the step before"),
        ("dh * (1 - y[:, t] ** 2)", "dh", "the derivative of the step's activation"),
        ("1 - y[:, t] ** 2", "1 - jnp.tanh(y[:, t]) ** 2", "the derivative of the step's activation"),
        ("dhidden += before[:, t]", "dhidden += y[:, t]", "grads/hidden_kernel"),
        ("dinput +=", "dinput =", "only one contribution is kept"),
        ("da.sum(axis=0)", "da.mean(axis=0)", "a mean where a sum belongs"),
    ],
}
