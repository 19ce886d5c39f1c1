"""How each tool takes a workload's gradient: a function, and a converter for its arguments."""

import os
from functools import partial

import numpy as np

SMALL_LOOPS_FLAG = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=65536"


def leaves(tree):
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    return [leaf for item in tree for leaf in leaves(item)] if isinstance(tree, tuple | list) else [tree]


def with_jitgrad(workload, params):
    import jitgrad

    return jitgrad.grad(workload.loss), lambda args: args


def with_jax(workload, params, tuned=False):
    if tuned:
        os.environ["XLA_FLAGS"] = SMALL_LOOPS_FLAG
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", not tuned)
    # Every entry is kept, beside jitgrad's, so that the two caches are empty and warm alike.
    jax.config.update("jax_compilation_cache_dir", os.path.join(os.environ["JITGRAD_CACHE_DIR"], "jax"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    gradient = jax.jit(jax.grad(workload.jax_loss))
    if isinstance(params, np.ndarray):  # The cheaper wait, where it serves.
        return lambda *args: gradient(*args).block_until_ready(), jax.device_put
    return lambda *args: jax.block_until_ready(gradient(*args)), jax.device_put


def with_torch(workload, params, compiled=False):
    import torch
    from torch.utils._pytree import tree_map_only

    def convert(args):
        params, *data = tree_map_only(np.ndarray, torch.tensor, args)
        return tree_map_only(torch.Tensor, torch.Tensor.requires_grad_, params), *data

    loss = torch.compile(workload.torch_loss, dynamic=False) if compiled else workload.torch_loss
    return lambda params, *data: torch.autograd.grad(loss(params, *data), leaves(params)), convert


PEERS = {
    "jax": with_jax,
    "jax.tuned": partial(with_jax, tuned=True),
    "torch": with_torch,
    "torch.compile": partial(with_torch, compiled=True),
}
TOOLS = {"jitgrad": with_jitgrad, **PEERS}
