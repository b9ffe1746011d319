"""Ranks meet under the real launchers, where these are installed, and under Slurm's variables."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import transduct

RANK = [sys.executable, str(Path(__file__).with_name("meeting_ranks.py"))]
# The shell stays the rank's parent, as with a script or `uv run`.
IN_A_SCRIPT = ["sh", "-c", '"$@" || exit 1', "sh", *RANK]
JOB = {"SLURM_JOB_ID": os.getpid(), "SLURM_NTASKS": 2, "SLURM_NNODES": 1}
# What a batch script has, and hands down to a launcher that it starts.
BATCH = JOB | {"SLURM_PROCID": 0, "SLURM_NTASKS": 8}


def ranks_of(*jobs):
    """Runs each command with its variables, all at once."""
    processes = [
        subprocess.Popen(
            command,
            env=os.environ | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            text=True,
        )
        for command, variables in jobs
    ]
    try:
        printed = "".join(process.communicate(timeout=120)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    return sorted(printed.splitlines())


def each_of(size):
    return [f"rank {rank} of {size}" for rank in range(size)]


def test_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    torchrun += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    assert ranks_of(([*torchrun, *IN_A_SCRIPT], BATCH | {"SLURM_STEP_ID": 0})) == each_of(2)


@pytest.mark.parametrize(
    "launcher",
    [["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"], ["mpiexec.hydra"]],
    ids=["Open MPI", "MPICH"],
)
def test_two_jobs_of_mpirun_at_once(launcher):
    if not shutil.which(launcher[0]):
        pytest.skip(f"{launcher[0]} is not installed")
    jobs = [([*launcher, "-n", str(size), *IN_A_SCRIPT], {}) for size in (2, 3)]
    assert ranks_of(*jobs) == sorted(each_of(2) + each_of(3))


@pytest.mark.parametrize(
    "of_rank",
    [
        lambda rank: {},
        lambda rank: (
            {"SLURM_NTASKS": 8, "SLURM_NNODES": 4, "SLURM_STEP_NUM_TASKS": 2}
            | {"SLURM_STEP_NUM_NODES": 1}
        ),
        lambda rank: {"PMI_RANK": rank, "PMI_SIZE": 2, "PMI_JOBID": "1.0"},
    ],
    ids=["plain", "a part of the job", "--mpi=pmi2"],
)
def test_srun(of_rank):
    steps = [JOB | {"SLURM_STEP_ID": 3, "SLURM_PROCID": rank} | of_rank(rank) for rank in (0, 1)]
    assert ranks_of(*((RANK, variables) for variables in steps)) == each_of(2)


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_ID": 0xFFFFFFFA}], ids=["sbatch", "salloc"])
def test_a_process_that_srun_did_not_start_waits_for_nobody(step, monkeypatch):
    for name, value in (BATCH | step).items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(ValueError, match="srun"):
        transduct.Communicator(timeout=1)


# Two networks that reach only each other. In the first, its own name is a loopback address.
TWO_HOSTS = """
set -e
enter() { mount -t sysfs sysfs /sys; ip link set lo up; mount --bind "$1" /etc/hosts; }
connect() {
  ip address add "$2/24" dev "$1"; ip link set "$1" up
  until ip link show "$1" | grep -q 'state UP'; do sleep 0.02; done
}
if [ "$1" = second ]; then
  shift; enter "$HOSTS/second"
  ip link add name v1 type veth peer name v0 netns "$FIRST"
  connect v1 192.0.2.2
  SLURM_PROCID=2 exec "$@"
fi
FIRST=$$ unshare --net --mount sh "$0" second "$@" &
until ip link show v0 >/dev/null 2>&1; do sleep 0.02; done
enter "$HOSTS/first"; connect v0 192.0.2.1
SLURM_PROCID=1 "$@" &
SLURM_PROCID=0 "$@"
wait
"""


def test_srun_on_two_hosts_of_which_the_first_calls_itself_127_0_1_1(tmp_path):
    apart = ["unshare", "--net", "--mount"]
    trial = "mount -t sysfs sysfs /sys && ip link add name v0 type veth peer name v1"
    if subprocess.run([*apart, "sh", "-c", trial], capture_output=True, timeout=30).returncode:
        pytest.skip("this user may not make networks")
    (tmp_path / "first").write_text("127.0.0.1 localhost\n127.0.1.1 gpu07-ib\n")
    (tmp_path / "second").write_text("127.0.0.1 localhost\n192.0.2.1 gpu07-ib\n")
    (tmp_path / "hosts.sh").write_text(TWO_HOSTS)
    variables = JOB | {"SLURM_NTASKS": 3, "SLURM_NNODES": 2, "SLURM_STEP_ID": 0, "HOSTS": tmp_path}
    variables |= {"SLURM_STEP_NODELIST": "gpu[07-08,11]-ib,cpu1", "TRANSDUCT_TOKEN": "secret"}
    assert ranks_of(([*apart, "sh", tmp_path / "hosts.sh", *RANK], variables)) == each_of(3)
