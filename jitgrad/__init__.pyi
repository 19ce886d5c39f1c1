# The public names. Each is imported when it is first used.
from . import image as image, nn as nn
from .api.callbacks import callback as callback
from .api.checking import check_grads as check_grads
from .api.custom import Primitive as Primitive, custom_jvp as custom_jvp, custom_vjp as custom_vjp
from .api.debugging import debug_nans as debug_nans
from .api.fixed_points import fixed_point as fixed_point
from .api.function import Function as Function
from .api.marks import (
    checkpoint as checkpoint,
    not_differentiable as not_differentiable,
    stop_gradient as stop_gradient,
)
from .api.products import hvp as hvp, jvp as jvp, vjp as vjp
from .api.programs import Program as Program, gradients as gradients, trace as trace
from .api.public import (
    grad as grad,
    hessian as hessian,
    jacfwd as jacfwd,
    jacobian as jacobian,
    jacrev as jacrev,
    jit as jit,
    value_and_grad as value_and_grad,
    vmap as vmap,
)
from .api.ravel import ravel as ravel
from .api.tape import GradientTape as GradientTape
from .errors import ConvergenceError as ConvergenceError, JitgradError as JitgradError, TraceError as TraceError
from .library.dual import identity as identity

__version__: str
