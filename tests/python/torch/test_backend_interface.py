"""The backend against what the installed PyTorch declares, so that nothing new passes unseen."""

import inspect
import re
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import transduct.torch  # noqa: F401
from transduct.torch._distributed import inner_backends
from transduct.torch._distributed.process_group import ProcessGroup
from transduct.torch._distributed.work import InnerWork

# What the base class may answer: none of these starts a transfer or changes who is in the group.
LEFT_TO_THE_BASE = """
    BackendType CUSTOM GLOO MPI NCCL UCC UNDEFINED XCCL _add_ephemeral_timeout _backend_id
    _device_types _enable_collectives_timing _get_backend_name _has_hooks _id
    _get_sequence_number_for_group _register_backend _register_on_completion_hook
    _set_default_backend _set_group_desc _set_group_name _set_sequence_number_for_group
    _wait_for_pending_works bound_device_id boxed get_backend get_reconfigure_handle group_desc
    group_name name new_window set_timeout size supports_abort_hooks supports_window unbox
    use_pg_for_symm_mem_rendezvous
"""
KNOWN_OPTIONS = """
    store group_rank group_size timeout group_id group_desc global_ranks_in_group process_group
    split_from enable_reconfigure
"""


def names_of(kind):
    return {name for name in dir(kind) if not name.endswith("_")}


def inherited(ours, base):
    owners = ours.__mro__[: ours.__mro__.index(base)]
    return {name for name in names_of(base) if not any(name in vars(x) for x in owners)}


@pytest.fixture
def group():
    dist.init_process_group("transduct", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_every_method_of_a_group_is_ours_or_known_to_be_harmless():
    assert inherited(ProcessGroup, dist.ProcessGroup) <= set(LEFT_TO_THE_BASE.split())


def test_every_method_of_a_collectives_work_is_the_inner_backends():
    assert inherited(InnerWork, dist.Work) == {"unbox"}


def test_every_option_of_a_new_backend_is_known():
    assert names_of(dist.distributed_c10d._DistributedBackendOptions) <= set(KNOWN_OPTIONS.split())


@pytest.mark.parametrize("method", ["send", "recv", "recv_anysource", "split_group"])
def test_our_methods_take_every_argument(method):
    declared = getattr(dist.ProcessGroup, method).__doc__.splitlines()[0]
    theirs = re.findall(r"(\w+): ", declared)
    ours = list(inspect.signature(getattr(ProcessGroup, method)).parameters)
    assert len(theirs) > 2 and len(ours) >= len(theirs)
    assert all(a == b or a.startswith("arg") for a, b in zip(theirs, ours, strict=False))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "name",
    [
        *("all_gather_single", "reduce_scatter_single", "all_to_all_single"),
        *("all_gather_into_tensor", "reduce_scatter_tensor"),
    ],
)
def test_collectives_run_on_the_inner_group(group, name):
    if not hasattr(dist, name):
        pytest.skip(f"this PyTorch has no {name}")
    work = getattr(dist, name)(result := torch.zeros(3), torch.arange(3.0), async_op=True)
    assert isinstance(work, InnerWork) and work.wait() and result.tolist() == [0, 1, 2]


def test_hooks_see_the_collectives(group):
    if not hasattr(dist.ProcessGroup, "register_pre_hook"):
        pytest.skip("this PyTorch has no hooks on collectives")
    seen = []
    group.register_pre_hook(7, lambda arguments: seen.append(1))
    dist.all_reduce(torch.ones(1))
    group.unregister_pre_hook(7)
    dist.all_reduce(torch.ones(1))
    assert seen == [1]


def test_the_check_for_nan_sees_the_collectives(monkeypatch, request):
    if not hasattr(dist.distributed_c10d, "NanCheckHook"):
        pytest.skip("this PyTorch has no such check")
    monkeypatch.setenv("TORCH_DIST_NAN_CHECK", "1")
    request.getfixturevalue("group")
    dist.all_reduce(torch.ones(1))
    with pytest.raises(RuntimeError, match="NaN"):
        dist.all_reduce(torch.tensor([torch.nan]))


@pytest.mark.skipif(inner_backends.has_nccl(), reason="Gloo must take the place of NCCL")
def test_a_group_keeps_its_device_and_can_be_split(monkeypatch):
    gpu = torch.device("cuda", 0)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: gpu)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    dist.init_process_group(
        "transduct", store=dist.HashStore(), rank=0, world_size=1, device_id=gpu
    )
    try:
        options = SimpleNamespace()  # PyTorch 2.11 would copy the parent's, which Gloo refuses.
        part = dist.split_group(split_ranks=[[0]], pg_options=options)
        for group in (dist.group.WORLD, dist.new_group(), part):
            assert (group.name(), group.bound_device_id) == ("transduct", gpu)
    finally:
        dist.destroy_process_group()


def test_a_later_question_binds_no_device(group):
    group._get_backend(torch.device("cuda", 0))
    assert group.bound_device_id is None


def test_what_the_backend_cannot_do_is_refused(group):
    with pytest.raises(NotImplementedError, match="reconfigure"):
        group.reconfigure(None)
    with pytest.raises(ValueError, match="no backend for xpu"):
        group.split_group([0], device_types=[torch.device("xpu")])


@pytest.mark.skipif(not hasattr(dist, "ProcessGroupNCCL2"), reason="only it connects at once")
def test_nccl_is_made_to_connect_on_first_use_and_with_only_the_two_ranks(group, monkeypatch):
    """A stand-in takes the place of NCCL's class, which can't be made without a GPU."""

    def record(store, rank, size, options):
        return SimpleNamespace(rank=rank, size=size, options=options)

    record.Options = dist.ProcessGroupNCCL.Options
    monkeypatch.setattr(dist, "ProcessGroupNCCL", record)
    monkeypatch.setattr(dist, "ProcessGroupNCCL2", record)
    member = inner_backends.Membership(
        dist.HashStore(), 1, 4, dist.default_pg_timeout, "g", [3, 5, 7, 9]
    )
    made = inner_backends.make_one_way_nccl(member, 3, 1)
    assert (made.rank, made.size, made.options.global_ranks_in_group) == (1, 2, [9, 5])
    assert made.options.lazy_init and inner_backends.make_nccl(member).options.lazy_init
