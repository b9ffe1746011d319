"""Every private name of PyTorch's that the package uses.

A name is here only if some version that we support has no public one. This module imports PyTorch,
so code that must work without PyTorch imports this module inside a function.
"""

import importlib
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.nn.modules import module as _modules
from torch.utils._pytree import tree_map_only

# Autograd, tracing and compiling. Every small call asks some of these, so they have no wrappers.

are_transforms_active = torch._C._are_functorch_transforms_active  # Those of `torch.func`.
count_dispatch_modes = torch._C._len_torch_dispatch_stack
has_storage = torch._C._has_storage
is_functional = torch._is_functional_tensor  # As XLA's tensors are, which have no memory.
is_profiling = torch._C._autograd._profiler_enabled
# As `torch.compiler.disable`, which would spend a second on importing the compiler at once.
never_compiled = _disable_dynamo


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which older compilers take to be true in any compiled call."""
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return bool(torch.compiler._is_exporting_flag)
    return torch.compiler.is_exporting()


def is_faking() -> bool:
    """Whether operators make fake tensors, which have shapes and no values."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def break_graph(reason: str) -> None:
    """Call this while `torch.compile` traces. With `fullgraph=True` its error gives the reason."""
    torch._dynamo.graph_break(msg=reason)


def start_lazy_backend() -> None:
    """Make the device `lazy` usable. It can't be started twice."""
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::empty.memory_format", "Lazy"):
        importlib.import_module("torch._lazy.ts_backend").init()


def is_in_forward_mode() -> bool:
    """Whether dual tensors can exist. Asking each tensor is slower."""
    return forward_ad._current_level >= 0


def has_saved_tensor_hooks() -> bool:
    """Whether what is saved for backward goes through hooks, as under checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def avoid_faulty_guards() -> None:
    """Call this while an operator is traced. It gives older compilers the later ones' default.

    PyTorch 2.9 checks a graph's sizes and floats in generated C++, which can pass when it should
    fail. The graph would then be reused for shapes that it was not compiled for.
    """
    config: Any = sys.modules.get("torch._dynamo.config")
    if config is not None and torch.__version__ < "2.11":
        config.enable_cpp_symbolic_shape_guards = False


def nonstrict_trace(function: Any) -> Any:
    """`torch.compiler.nonstrict_trace`, which older versions lack."""
    return torch._dynamo.nonstrict_trace(function)


def count_writes(tensor: torch.Tensor) -> int | None:
    """How often a tensor has been written in place, or None where PyTorch keeps no count."""
    return None if torch.compiler.is_compiling() or tensor.is_inference() else tensor._version


def function_of(node: Any) -> type | None:
    """The `autograd.Function` that made a node of the backward graph, or None."""
    return getattr(node, "_forward_cls", None)


def next_node_number() -> int:
    """The number that this thread's next node of the backward graph will get."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    """The number of a node of the backward graph. That of a leaf's is above all others."""
    number: int = node._sequence_nr()
    return number


def is_batch_of_gradients(gradient: torch.Tensor) -> bool:
    """Whether backward runs under `vmap`, or with `is_grads_batched`."""
    return are_transforms_active() or torch._C._functorch.is_legacy_batchedtensor(gradient)


# Modules and their hooks.


def compiled_module(wrapper: Any) -> torch.nn.Module:
    """The module that `torch.compile` has wrapped."""
    module: torch.nn.Module = wrapper._orig_mod
    return module


def running_data_parallel() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


def is_ready_for_backward(wrapper: Any) -> bool:
    """Whether a DistributedDataParallel has had a forward that prepared it to average."""
    if wrapper._use_python_reducer:  # It needs no preparation.
        return True
    return bool(wrapper._lazy_init_ran and wrapper.require_forward_param_sync)


def note_backward(wrapper: Any) -> None:
    """Make `has_had_backward` true until the DistributedDataParallel's next forward.

    Each forward sets this flag to True or False, and DDP tests only its truth. A hook would do too,
    but would be pickled with the wrapper.
    """
    if wrapper.require_forward_param_sync and not wrapper._use_python_reducer:
        wrapper.require_forward_param_sync = 1


def has_had_backward(wrapper: Any) -> bool:
    """Whether `note_backward` has been called since the wrapper's latest forward."""
    return not isinstance(wrapper.require_forward_param_sync, bool)


def is_in_backward() -> bool:
    """Whether this thread is in a backward pass, as it is while a checkpoint is recomputed."""
    return torch._C._current_graph_task_id() != -1


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether the module has forward hooks or pre-hooks of its own."""
    return len(module._forward_pre_hooks) + len(module._forward_hooks) > 0


def has_backward_hooks(module: torch.nn.Module) -> bool:
    """Whether the module has backward hooks or pre-hooks of its own."""
    return len(module._backward_pre_hooks) + len(module._backward_hooks) > 0


def has_global_forward_hooks() -> bool:
    """Whether any forward hook or pre-hook is registered for all modules."""
    return len(_modules._global_forward_pre_hooks) + len(_modules._global_forward_hooks) > 0


def has_global_backward_hooks() -> bool:
    """Whether any backward hook or pre-hook is registered for all modules."""
    return len(_modules._global_backward_pre_hooks) + len(_modules._global_backward_hooks) > 0


def run_global_forward_hooks(module: torch.nn.Module, given: Any, made: Any) -> list[Any]:
    """Run them as if `module(given)` had returned `made`, and return what each returns."""
    results = [hook(module, (given,)) for hook in _modules._global_forward_pre_hooks.values()]
    for key, hook in _modules._global_forward_hooks.items():
        keywords: list[Any] = [{}] if key in _modules._global_forward_hooks_with_kwargs else []
        results.append(hook(module, (given,), *keywords, made))
    return results


# FSDP2. A unit is a module that was given to `fully_shard`.


def fsdp_units() -> list[torch.nn.Module]:
    """All the units that exist."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return []
    modules = sys.modules["torch.distributed._composable_state"]._module_state_mapping
    return [x for x in modules if isinstance(x, fsdp.FSDPModule)]


def hold_gathered(unit: Any) -> Callable[[Any], Any]:
    """Begin a forward of the unit, during which its calls neither gather nor shard anything.

    Returns the function that ends that forward. It takes the forward's output, and returns it with
    the hook that gathers for backward. The gradients are reduced at the end of backward.
    """
    state = unit._get_fsdp_state()
    phases = type(state._training_state)
    is_running = state._training_state is phases.FORWARD
    if not is_running:
        state._pre_forward(unit, (), {})
    # In this phase a call is taken for checkpointing's second pass, and only has its dtypes cast.
    phase, state._training_state = state._training_state, phases.PRE_BACKWARD

    def release(output: Any) -> Any:
        state._training_state = phase
        return output if is_running else state._post_forward(unit, (), output)

    return release


def skipped_casts(unit: Any) -> tuple[torch.dtype | None, torch.dtype | None]:
    """The dtypes for a unit's inputs and outputs, if it does not cast them while it is held.

    PyTorch 2.11 does not, and 2.16 does.
    """
    state = unit._get_fsdp_state()
    if hasattr(state, "_cast_forward_inputs"):
        return None, None
    policy = state._mp_policy
    return policy.param_dtype if policy.cast_forward_inputs else None, policy.output_dtype


def cast_floats(dtype: torch.dtype, values: Any) -> Any:
    """Nested values, with their floating-point tensors in that dtype."""
    return tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values
    )


# torch.distributed.


def timeout_of(options: Any) -> timedelta:
    """The timeout in a backend's options."""
    timeout: timedelta = options._timeout
    return timeout


def set_timeout(options: Any, timeout: timedelta) -> None:
    """Set the timeout in a backend's options."""
    options._timeout = timeout


def set_backends(group: Any, on_cpu: tuple[Any, Any], on_cuda: tuple[Any, Any]) -> None:
    """Give a process group a `(BackendType, backend)` for each device. The CPU's is the default."""
    group._set_default_backend(on_cpu[0])
    group._register_backend(torch.device("cpu"), *on_cpu)
    group._register_backend(torch.device("cuda"), *on_cuda)


def name_group(group: Any, name: str, description: str) -> None:
    """Set a process group's `group_name` and `group_desc`."""
    group._set_group_name(name)
    group._set_group_desc(description)


class LearnsItsDevice:
    """A base for a process group of ours, to which older versions do not pass `device_id`.

    Before they register a new group, they ask it for that device's backend, to connect it.
    """

    bound_device_id: torch.device | None

    def _get_backend(self: Any, device: torch.device) -> Any:
        backend = torch.distributed.ProcessGroup._get_backend(self, device)
        is_new = self not in torch.distributed.distributed_c10d._world.pg_map
        if is_new and device.index is not None:
            self.bound_device_id = device
        return backend


def attach_nan_check(group: Any) -> None:
    """Have a group's collectives refuse NaN, in the versions that have such a check."""
    if hasattr(torch._C._distributed_c10d, "NanCheckHook"):
        torch._C._distributed_c10d.NanCheckHook.attach(group)


def split_source(options: Any) -> Any:
    """The NCCL backend from which PyTorch splits the group that `options` describe, or None."""
    if hasattr(options, "split_from"):
        return options.split_from
    world: Any = torch.distributed.group.WORLD
    if world is None or not world.bound_device_id:
        return None
    c10d: Any = torch.distributed.distributed_c10d
    return c10d._get_split_source(world)


def split_color(global_ranks: list[int]) -> int:
    """The number by which these ranks find one another when NCCL splits a communicator."""
    return torch.distributed.distributed_c10d._process_group_color(global_ranks)


def start_coalescing(group: Any, device: torch.device) -> None:
    """Have a process group's backend join the calls that follow."""
    group._start_coalescing(device)


def end_coalescing(group: Any, device: torch.device) -> Any:
    """The Work of the joined calls, or None."""
    return group._end_coalescing(device)


class HasCoalescing:
    """A base for a process group of ours that has `start_coalescing` and `end_coalescing`."""

    def _start_coalescing(self: Any, device: torch.device) -> None:
        self.start_coalescing(device)

    def _end_coalescing(self: Any, device: torch.device) -> Any:
        return self.end_coalescing(device)


def source_rank_of(work: Any) -> int:
    """`work.source_rank()`, without its warning of deprecation."""
    rank: int = work._source_rank()
    return rank


class HasSourceRank:
    """A base for a Work of ours, which answers `dist.recv`'s question with its `source_rank`."""

    def _source_rank(self: Any) -> int:
        rank: int = self.source_rank()
        return rank


# oneDNN's matrix products on the CPU, whose weights are packed once into the order that its kernels
# read. PyTorch's own compiler calls these operators.

_TYPICAL_ROWS = 384  # A hint for the packing. Any number of rows may be multiplied.


def cpu_has_bfloat16() -> bool:
    """Whether the hardware multiplies bfloat16. On x86, oneDNN also claims what it emulates."""
    emulates = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()) and (
        not emulates or torch.cpu._is_avx512_bf16_supported()
    )


def onednn_takes_bfloat16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def pack_weight(weight: torch.Tensor) -> Any:
    """For `packed_linear`, from a float32 or bfloat16 `[N, K]`."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def packed_linear(rows: torch.Tensor, packed: Any, bias: torch.Tensor | None) -> torch.Tensor:
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")
    return product


def pack_int8_weight(weight: torch.Tensor) -> Any:
    """For `int8_linear`, from an int8 `[N, K]`."""
    return torch.ops.onednn.qlinear_prepack(weight, [_TYPICAL_ROWS, weight.shape[1]])


def int8_linear(
    rows: torch.Tensor, packed: Any, scales: torch.Tensor, bias: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """`rows @ weight.T * scales + bias`, of uint8 `rows`. `scales` and `bias` are float32."""
    zero_points = torch.zeros(len(scales), dtype=torch.int64)
    product: torch.Tensor = torch.ops.onednn.qlinear_pointwise(
        rows, 1.0, 0, packed, scales, zero_points, bias, 1.0, 0, dtype, "none", [], ""
    )
    return product
