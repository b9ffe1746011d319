"""Install fast_rnnt and optimized_transducer, for the CPU, beside this Python's PyTorch.

Their own builds download a pybind11 from GitHub that is older than PyTorch allows. So their
sources from PyPI are compiled here, unchanged, with the pybind11 that PyTorch ships.
"""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

import torch
from torch.utils.cpp_extension import load_inline

# Each peer's version, and the sources of its extension.
PEERS = {
    "fast_rnnt": (
        "1.3",
        "csrc/mutual_information_cpu.cu python/csrc/fast_rnnt.cu python/csrc/mutual_information.cu",
    ),
    "optimized_transducer": (
        "1.4",
        "csrc/cpu.cc csrc/transducer-loss.cc python/csrc/optimized_transducer.cc",
    ),
}
SITE_PACKAGES = Path(sysconfig.get_path("platlib"))


def install(name: str, version: str, sources: str, folder: Path) -> None:
    download = ["download", "--quiet", "--no-deps", "--dest", str(folder), f"{name}=={version}"]
    subprocess.run([sys.executable, "-m", "pip", *download], check=True)
    with tarfile.open(folder / f"{name}-{version}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    root = folder / f"{name}-{version}"
    extension = load_inline(
        f"_{name}",
        [f'#include "{name}/{source}"' for source in sources.split()],
        extra_cflags=[
            "-O3",
            "-DNDEBUG",
        ],  # As their own builds have, since the benchmarks time them.
        extra_include_paths=[str(root)],
        build_directory=str(folder),
    )
    shutil.copy(extension.__file__, SITE_PACKAGES)
    shutil.copytree(root / name / "python" / name, SITE_PACKAGES / name, dirs_exist_ok=True)
    for template in (SITE_PACKAGES / name).glob("*.py.in"):
        text = template.read_text().replace("@TORCH_VERSION@", torch.__version__)
        template.with_suffix("").write_text(text)


if __name__ == "__main__":
    for name, (version, sources) in PEERS.items():
        with tempfile.TemporaryDirectory() as folder:
            install(name, version, sources, Path(folder))
