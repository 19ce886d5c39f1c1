"""NumPy functions as PyTorch operations, against PyTorch's own checks and its own operations."""

import copy
import dataclasses
import gc
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import jitgrad
from jitgrad.interop.torch import to_torch


def leaf(*shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=dtype, generator=generator, requires_grad=True)


@to_torch
def diffuse(u, rate, steps=3):
    for _ in range(steps):
        u[1:-1] += rate * np.tanh(u[2:] - 2 * u[1:-1] + u[:-2])
    return u, np.sum(u**2)


@to_torch
def waves(x, scale=1.0):
    return np.sin(scale * x)


def test_a_loop_that_writes_to_its_argument_passes_pytorchs_checks():
    inputs = leaf(5), leaf()
    assert gradcheck(diffuse, inputs, check_forward_ad=True)
    assert gradgradcheck(diffuse, inputs, check_fwd_over_rev=True)
    assert_close(inputs, (leaf(5), leaf()), rtol=0, atol=0)


def test_complex_numbers_pass_pytorchs_checks():
    function = to_torch(lambda z, x: (z * z.conj() * np.exp(1j * x) + z**2, np.abs(z) * x))
    inputs = leaf(2, dtype=torch.complex128), leaf(2)
    assert gradcheck(function, inputs, check_forward_ad=True)
    assert gradgradcheck(function, inputs)


def test_a_third_derivative():
    x = leaf(3)
    y = waves(x)
    for _ in range(3):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_close(y, -x.cos())


def test_a_loop_whose_length_depends_on_data():
    @to_torch
    def halvings(x):
        history = []
        while x > 1:
            x = x / 2
            history.append(x**2)
        return history

    for start, slope in ((3.0, 1 / 4 + 1 / 16), (5.0, 1 / 4 + 1 / 16 + 1 / 64)):
        x = torch.tensor(start, dtype=torch.float64, requires_grad=True)
        sum(halvings(x)).backward()
        assert x.grad.item() == 2 * start * slope


@pytest.mark.parametrize(
    ("dtype", "view"),
    [
        (torch.float32, lambda x: x),
        (torch.float64, lambda x: x.T),
        (torch.float64, lambda x: x[::2, 1:]),
        (torch.float64, lambda x: x[0].expand(3, 4)),
        (torch.float64, lambda x: x[:0]),
        (torch.complex64, lambda x: x.conj()),
        (torch.complex128, lambda x: x.conj().imag),
    ],
    ids=["float32", "transposed", "strided", "expanded", "empty", "conjugated", "negated"],
)
def test_dtypes_and_layouts(dtype, view):
    def value_and_gradient(function):
        x = leaf(3, 4, dtype=dtype)
        y = function(view(x))
        return y, torch.autograd.grad(y.real.sum(), x)

    assert_close(value_and_gradient(waves), value_and_gradient(torch.sin))


@dataclasses.dataclass
class Settings:
    power: int

    def __post_init__(self):
        self.offset = np.float64(0.5)


def test_arguments_and_results_of_every_kind():
    @to_torch
    def model(params, rows, settings, *, weight, reduction):
        scores = (params["w"][rows] * params["rest"][0] + settings.offset) ** settings.power * weight
        return {"loss": scores.sum() if reduction == "sum" else scores, "best": np.argmax(scores), "none": None}

    w, scale, weight, rows = leaf(4), leaf().detach(), leaf(3), torch.tensor([3, 0, 3])
    result = model({"w": w, "rest": [scale]}, rows, Settings(2), weight=weight, reduction="sum")
    scores = (w[rows] * scale + 0.5) ** 2 * weight
    assert_close(result, {"loss": scores.sum(), "best": scores.argmax(), "none": None})
    assert not result["best"].requires_grad
    assert_close(torch.autograd.grad(result["loss"], (w, weight)), torch.autograd.grad(scores.sum(), (w, weight)))


def test_forward_mode_beside_an_integer_result():
    function, x = to_torch(lambda x, rows: (x[rows] ** 2, np.argmax(x))), leaf(3).detach()
    with forward_ad.dual_level():
        squares, best = function(forward_ad.make_dual(x, torch.ones_like(x)), torch.tensor([2, 0]))
        assert_close(forward_ad.unpack_dual(squares).tangent, 2 * x[[2, 0]])
        assert forward_ad.unpack_dual(best).tangent is None


def test_one_tensor_in_two_places():
    x = leaf(3)
    assert_close(torch.autograd.grad(waves(x, x).sum(), x), torch.autograd.grad((x * x).sin().sum(), x))


def test_an_unused_result_contributes_nothing():
    x = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    to_torch(lambda x: (np.sqrt(x), 3 * x))(x)[1].sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_without_gradients_nothing_is_recorded():
    x = leaf(3)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y = waves(x)
        assert_close(y, x.sin())
        assert not y.requires_grad


def test_a_result_can_be_changed_in_place():
    x = leaf(3)
    same, grown = to_torch(lambda x: (x, np.exp(x)))(x)
    (same.mul_(2) + grown.mul_(3)).sum().backward()
    assert_close(x, leaf(3), rtol=0, atol=0)
    assert_close(x.grad, 2 + 3 * x.exp())


def test_changing_an_argument_before_the_backward_pass_is_detected():
    x = leaf(3) * 1
    y = waves(x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_arguments_are_saved_without_a_copy_and_residuals_are_freed():
    w, data = leaf(20), leaf(30, 20).detach()
    y = to_torch(lambda w, data: np.sum(np.tanh(data @ w)))(w, data)
    assert [saved.data_ptr() for saved in y.grad_fn.saved_tensors if saved.ndim == 2] == [data.data_ptr()]
    residual = weakref.ref(y.grad_fn.saved_tensors[-1].untyped_storage())
    assert residual() is not None
    y.backward()
    gc.collect()
    assert residual() is None


def test_later_changes_outside_reach_no_derivative():
    outside = {"scale": np.array([1.0, 2.0, 3.0]), "shift": 0.5, "shape": np.sin}
    function, x = to_torch(lambda x: np.sum(outside["shape"](outside["scale"] * x + outside["shift"]))), leaf(3)
    scale, y = torch.tensor(outside["scale"]), function(x)
    outside["scale"][:] = 7
    outside.update(shift=0.0, shape=np.exp)
    assert_close(function(x), (7 * x).exp().sum())

    assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], scale * (scale * x + 0.5).cos())
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), x)[0], -(scale**2) * (scale * x + 0.5).sin())


def test_draws_and_callbacks_happen_once():
    generator, twin, seen = np.random.default_rng(0), np.random.default_rng(0), []

    @to_torch
    def noisy(x):
        jitgrad.callback(lambda x: seen.append(x), None, x)
        return np.sum(x**2 * generator.normal(size=3))

    x = leaf(3)
    first, second = noisy(x), noisy(x)
    for y in (first, second):
        assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], 2 * x * torch.tensor(twin.normal(size=3)))
    with pytest.raises(jitgrad.TraceError, match="would repeat a draw"):
        torch.autograd.grad(first, x, create_graph=True)
    assert len(seen) == 2
    assert generator.normal() == twin.normal()


def test_a_second_derivative_does_not_print_again(capsys):
    @to_torch
    def cube(x):
        print("once")
        return x**3

    x = leaf()
    assert_close(torch.autograd.functional.hessian(cube, x), 6 * x.detach())
    assert capsys.readouterr().out == "once\n"


def test_a_custom_rule_holds_at_each_order():
    @jitgrad.custom_vjp
    def rounded(x):
        return np.round(x)

    rounded.defvjp(lambda x: (np.round(x), x), lambda x, cotangent: (cotangent * x**2,))
    x = leaf(3)
    y = to_torch(rounded)(x).sum()
    assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], x**2)
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), x)[0], 2 * x)


def test_errors_name_the_users_line():
    with pytest.raises(IndexError) as caught:
        to_torch(lambda x, rows: x[rows])(leaf(3), torch.tensor([3]))
    assert "test_interop_torch.py" in "".join([str(caught.value), *getattr(caught.value, "__notes__", [])])


def plain_waves(x):
    return np.sin(x)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.first, self.second = torch.nn.Parameter(leaf(3)), waves, to_torch(plain_waves)

    def forward(self, x):
        return self.second(self.first(x, scale=self.weight))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_module_can_be_cloned_and_checkpointed(clone):
    layer, x = clone(Layer()), leaf(3).detach() + 1
    checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert_close(layer.weight.grad, x * (layer.weight * x).cos() * (layer.weight * x).sin().cos())


def test_torch_compile_leaves_both_passes_alone():
    function, x = to_torch(lambda x: np.sum(np.cos(x))), leaf(3)
    slope = torch.compile(lambda x: torch.autograd.grad(function(2 * x) + 1, x)[0], backend="eager")
    assert_close(slope(x), -2 * (2 * x).sin())


def test_a_tensor_that_is_not_an_argument_is_refused():
    weight = leaf(3)
    with pytest.raises(jitgrad.TraceError, match="Tensor"):
        to_torch(lambda x: x * weight)(leaf(3))


def test_torch_is_imported_only_on_request_and_its_absence_is_explained():
    script = (
        "import sys, jitgrad; assert not {'torch', 'jitgrad.interop'} & set(sys.modules); "
        "sys.modules['torch'] = None; import jitgrad.interop.torch"
    )
    assert (
        'pip install ".[torch]"'
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
