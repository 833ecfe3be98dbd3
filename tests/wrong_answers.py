"""The usual wrong answers to the course's exercises.

Each is a change to the model answer, as the right text, the wrong text, and words that the report must have.
"""

WRONG_ANSWERS = {
    "1.1": [
        ("-2 * x * jnp.exp(-(x**2))", "jnp.exp(-(x**2))", "?"),
        ("-2 * x *", "2 * x *", "sign is flipped"),
        ("-2 * x * jnp.exp(-(x**2))", "-2 * x + jnp.exp(-(x**2))", "?"),
        ("-2 * x * jnp.exp(-(x**2))", "__import__('jax').grad(lambda x: bell(x).sum())(x)", "autodiff"),
    ],
    "1.2": [
        ("jnp.sin(x) + x * jnp.cos(x)", "x * jnp.cos(x)", "?"),
        ("jnp.sin(x) + x * jnp.cos(x)", "jnp.cos(x)", "?"),
    ],
    "1.3": [
        ("-a / b**2", "a / b**2", "sign is flipped"),
        ("-a / b**2", "-1 / b**2", "?"),
        ("1 / b\n", "b\n", "?"),
    ],
    "2.1": [
        ("da = ds + dp * b", "da = dp * b", "?"),
        ("ds = dy * p\n    dp = dy * s", "ds = dy * s\n    dp = dy * p", "?"),
        ("ds = dy * p\n    dp = dy * s", "ds = p\n    dp = s", "does not depend on dy"),
    ],
    "2.2": [
        ("y * (1 - y)", "x * (1 - x)", "?"),
        ("dy * y * (1 - y)", "y * (1 - y)", "does not depend on dy"),
        ("dy * y * (1 - y), ()", "dy * y * (1 - y)", "?"),
    ],
    "2.3": [
        ("square_cache, dh)", "square_cache, dy)", "?"),
        ("return dx, ()", "return dh, ()", "?"),
    ],
    "3.1": [
        ("dy.sum(axis=0)", "dy.mean(axis=0)", "a mean where a sum belongs"),
        ("dy.sum(axis=0)", "dy", "shape"),
        ("x.T @ dy", "dy.T @ x", "transposed"),
        ('dy @ weights["kernel"].T', 'dy @ weights["kernel"]', "?"),
        (' + weights["bias"], x', ", x", "?"),
    ],
    "3.2": [
        ("jnp.where(x > 0, dy, 0)", "dy", "passed on unchanged"),
        ("x > 0", "dy > 0", "?"),
        ("x > 0", "x < 0", "?"),
        ("jnp.where(x > 0, dy, 0)", "dy * jnp.maximum(x, 0)", "?"),
        ("jnp.where(x > 0, dy, 0)", "dy if x > 0 else 0 * dy", "?"),
    ],
    "4.1": [
        ("p * (dy - shared)", "dy * p * (1 - p)", "diagonal"),
        ("(dy * p).sum(axis=1", "(dy * p).sum(axis=0", "?"),
        ("dy - shared", "dy + shared", "?"),
    ],
    "4.2": [
        ("(p - one_hot)", "(one_hot - p)", "sign is flipped"),
        ("(p - one_hot)", "p", "?"),
        ("(p - one_hot)", "(p - one_hot) / len(p)", "batch size"),
        ("dy[:, None] * (p - one_hot)", "p - one_hot", "does not depend on dy"),
        ("logits - logits.max(axis=1, keepdims=True)", "logits", "?"),
    ],
    "5.1": [
        ("dx[i + k] +=", "dx[i + k] =", "?"),
        ("dkernel[k] +=", "dkernel[k] =", "?"),
        ("dy[i] * kernel[k]", "dy[i] * kernel[-1 - k]", "?"),
    ],
    "5.2": [
        ("].add(dy @", "].set(dy @", "?"),
        ("dy @ kernel[i, j].T", "dy @ kernel[2 - i, 2 - j].T", "mirrored"),
        ("dy_rows.sum(axis=0)", "dy_rows.mean(axis=0)", "a mean where a sum belongs"),
    ],
    "5.3": [
        ("dy[..., None] * winners", "dy[..., None] * jnp.ones_like(winners)", "?"),
        ("dy[..., None] * winners", "dy[..., None] * jnp.ones_like(winners) / 4", "?"),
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
        ("x > 0", "x < 0", "layer 0 (relu)"),
        ("dy.sum(axis=0)", "dy.mean(axis=0)", "layer 2 (dense)"),
        ("(p - one_hot)", "(one_hot - p)", "sign is flipped"),
    ],
    "6.1": [
        ("1 / (1 + jnp.exp(-x))", "jnp.exp(x) / (1 + jnp.exp(x))", "NaN"),
        ("1 / (1 + jnp.exp(-x))", "1 / (1 + jnp.exp(x))", "?"),
    ],
    "6.2": [
        ("(dy - mean(dy) - y * mean(dy * y)) / s", "dy / s", "?"),
        ("dy - mean(dy) - y", "dy - y", "?"),
        ("mean(dy * y)) / s", "mean(dy * y))", "?"),
    ],
    "6.3": [
        ("jnp.where(winner == corner, dy, 0)", "dy / 4", "?"),
        ("for corner in range(4)", "for corner in (0, 2, 1, 3)", "?"),
    ],
}
