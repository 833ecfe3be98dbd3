"""`check_gradient` on PyTorch's tensors. These need PyTorch, and skip without it."""

import pytest

import funnet as fn
from slips import LABELS, OTHER, ROWS

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def found(f, *args):
    report = fn.check_gradient(f, *args)
    assert not report.unverified, report
    return [(fault.where, fault.kind) for fault in report.faults]


def function(torch, forward, backward):
    """A `Function` of one tensor, whose backward is `backward(ctx, x, dy)`."""

    class Mine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(ctx, x)

        @staticmethod
        def backward(ctx, dy):
            return backward(ctx, *ctx.saved_tensors, dy)

    return Mine


@pytest.mark.parametrize("given", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("inside", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize(("factor", "faults"), [(1, []), (1.001, [("dx", "factor")])])
def test_a_thousandth_shows_through_any_dtype(torch, given, inside, factor, faults):
    dtype = getattr(torch, inside)
    sine = function(
        torch,
        lambda ctx, x: x.to(dtype).sin().to(x.dtype),
        lambda ctx, x, dy: factor * dy * x.to(dtype).cos().to(x.dtype),
    )
    assert found(sine.apply, torch.tensor(ROWS).to(getattr(torch, given))) == faults


def test_a_bug_that_only_float32_reaches(torch):
    double = function(torch, lambda ctx, x: 2 * x, lambda ctx, x, dy: dy * (2 + (dy.dtype == torch.float32)))
    [fault] = fn.check_gradient(double, torch.tensor(ROWS)).faults
    assert fault.name == "Mine" and "1.5 times" in fault.cause and "dtypes as given" in fault.cause


def test_only_the_tensors_that_require_a_gradient_are_checked(torch):
    def loss(logits, weights, labels):
        return torch.nn.functional.cross_entropy(logits, labels, weights.abs()), logits.argmax(1), None

    args = torch.tensor(ROWS, requires_grad=True), torch.tensor(OTHER[0]), torch.tensor(LABELS).long()
    report = fn.check_gradient(loss, *args)
    assert report.ok and report.gradients == ("dlogits",) and args[0].grad is None
    assert [(note.where, note.kind) for note in report.notes] == [("dweights", "skipped")]


@pytest.mark.parametrize("wrong", [(), ("dx",), ("dmodule/gain",)])
def test_a_module_is_checked_in_its_input_and_its_parameters(torch, wrong):
    """The gain starts at ones, where a dx that forgets it looks right."""

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.save_for_backward(x, gain)
            return x * gain

        @staticmethod
        def backward(ctx, dy):
            x, gain = ctx.saved_tensors
            total = torch.mean if "dmodule/gain" in wrong else torch.sum
            return dy if "dx" in wrong else dy * gain, total(dy * x, 0)

    class Scaled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.norm = torch.nn.Parameter(torch.ones(5)), torch.nn.BatchNorm1d(5, affine=False)

        def forward(self, x):
            return Scale.apply(self.norm(x), self.gain)

    module, x = Scaled(), torch.tensor(ROWS)
    report = fn.check_gradient(module, x)
    assert tuple(fault.where for fault in report.faults) == wrong and not report.notes
    assert repr(report).endswith("1 fault; checked dx, dmodule/gain." if wrong else "in dx, dmodule/gain.")
    assert not module.norm.running_mean.any() and module.gain.grad is None
    assert fn.check_gradient(Scale, x, module.gain).gradients == ("dx", "dgain")


def test_a_module_with_random_draws_and_float32_weights_is_left_as_it_was(torch):
    module = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.Dropout(), torch.nn.ReLU(inplace=True))
    state = torch.get_rng_state()
    assert found(module, torch.tensor(ROWS)) == []
    assert torch.equal(state, torch.get_rng_state()) and module[0].weight.dtype == torch.float32


def test_a_gradient_that_is_cut_off(torch):
    x = torch.tensor(ROWS)
    assert found(lambda x: x.detach().sin(), x) == [("dx", "zero")]
    assert found(function(torch, lambda ctx, x: x.sin(), lambda ctx, x, dy: None), x) == [("dx", "zero")]


def test_a_backward_must_run_twice_and_read_only_its_context(torch):
    def stash(ctx, x):
        ctx.cosine = outside["cosine"] = x.cos()
        return x.sin()

    outside, x = {}, torch.tensor(ROWS)
    assert found(function(torch, stash, lambda ctx, x, dy: dy * ctx.cosine), x) == []
    assert found(function(torch, stash, lambda ctx, x, dy: ctx.cosine.mul_(dy)), x) == [("cache", "cache")]
    assert found(function(torch, stash, lambda ctx, x, dy: dy * outside["cosine"]), x) == [("cache", "cache")]


@pytest.mark.parametrize(("rule", "is_right"), [(lambda z: 2 * z.conj(), True), (lambda z: 2 * z, False)])
def test_a_complex_gradient_follows_pytorchs_convention(torch, rule, is_right):
    square = function(torch, lambda ctx, z: z * z, lambda ctx, z, dy: dy * rule(z))
    assert fn.check_gradient(square, torch.tensor(ROWS + 1j * OTHER)).ok == is_right


@pytest.mark.parametrize(("sign", "faults"), [(1, []), (-1, [("dx", "sign")])])
def test_a_pair_on_tensors(torch, sign, faults):
    assert found((lambda x: (x.sin(), x), lambda dy, x: sign * dy * x.cos()), torch.tensor(ROWS)) == faults


def test_a_wrong_shape_is_a_fault(torch):
    turned = function(torch, lambda ctx, x: x.sin(), lambda ctx, x, dy: dy.T)
    [fault] = fn.check_gradient(turned, torch.tensor(ROWS)).faults
    assert fault.kind == "error" and "expected shape compatible with [4, 5]" in fault.cause


@pytest.mark.parametrize(
    ("rule", "where"),
    [(lambda ctx, x, dy: dy.mul_(x.cos()), "dy"), (lambda ctx, x, dy: dy * x.cos_(), "cache")],
)
def test_a_write_into_what_autograd_shares_is_a_fault(torch, rule, where):
    assert [at for at, _ in found(function(torch, lambda ctx, x: x.sin(), rule), torch.tensor(ROWS))] == [
        where
    ]


@pytest.mark.parametrize("steps", [15, 127])
def test_a_quantiser_is_not_taken_for_rounding(torch, steps):
    through = function(torch, lambda ctx, x: (x * steps).round() / steps, lambda ctx, x, dy: dy)
    assert found(through, torch.tensor(ROWS)) == [("dx", "nonzero")]


def test_a_marked_output_and_a_context_by_another_name(torch):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.mark_non_differentiable(mean := x.mean(0))
            return mean, 2 * x

        @staticmethod
        def backward(context, dmean, dy):
            return 2 * dy

    assert repr(fn.check_gradient(Double, torch.tensor(ROWS))) == "No fault in dx."


def test_inputs_at_the_edge_of_a_domain_that_is_enforced(torch):
    x = torch.tensor(ROWS)
    assert found(torch.nn.functional.binary_cross_entropy, x.sigmoid(), (x > 0).float()) == []
