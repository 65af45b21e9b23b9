"""vLLM's CPU kernels, compiled from its source release, since its wheel on PyPI has only GPU kernels.

vLLM's own build clones and compiles oneDNN, which needs a Git host and a long time. Without the oneDNN
operators vLLM multiplies matrices with torch, so this build leaves them out.
"""

import os
import re
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from oarlock.localcluster.commands import ClusterError, run

# Each head size adds to the compile time. This one is SmolLM2's, Llama 3.2 1B's and Qwen2.5 0.5B's.
HEAD_SIZES = [64]
FLAGS = [
    *("-std=c++20", "-O2", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c", "-DNDEBUG", "-DPy_LIMITED_API=3"),
    *("-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DTORCH_EXTENSION_NAME=_C"),
]
# vLLM imports one of these, by the processor's instruction set. AVX2 code runs on all of them.
MODULES = ["_C", "_C_AVX2", "_C_AVX512"]


def compile_kernels(source: Path, torch: Path, library: Path) -> None:
    """Build `library` from the unpacked release in `source`, which is edited, against the package `torch`."""
    kernels = source / "csrc/cpu"
    generator = kernels / "generate_cpu_attn_dispatch.py"
    _edit(generator, r"^HEAD_DIMS_32 = [^\n]*", f"HEAD_DIMS_32 = {HEAD_SIZES}")
    _edit(generator, r"^HEAD_DIMS_16 = [^\n]*", "HEAD_DIMS_16 = []")
    _edit(kernels / "torch_bindings.cpp", r"^  // Helper function to release oneDNN handlers.*?(?=^#endif)", "")
    run([sys.executable, generator])

    includes = [source / "csrc", torch / "include", torch / "include/torch/csrc/api/include"]
    compiler = ["g++", *FLAGS, *(f"-I{folder}" for folder in [*includes, sysconfig.get_path("include")])]
    with tempfile.TemporaryDirectory() as scratch:
        # Parsing torch's headers would be most of the work for each file.
        header = Path(scratch, "torch.h")
        header.write_text("#include <torch/all.h>\n")
        run([*compiler, "-x", "c++-header", header, "-o", f"{header}.gch"])

        def compile_file(file: Path) -> Path:
            output = Path(scratch, f"{file.stem}.o")
            run([*compiler, "-include", header, "-c", file, "-o", output])
            return output

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_file, _sources(source)))
        run(
            ["g++", "-shared", "-fopenmp", *objects, f"-L{torch}/lib", "-lc10", "-ltorch", "-ltorch_cpu", "-o", library]
        )


def _sources(source: Path) -> list[Path]:
    cmake = (source / "cmake/cpu_extension.cmake").read_text()
    listing = cmake.partition("set(VLLM_EXT_SRC_AVX2")[2].partition(")")[0]
    return [source / name for name in re.findall(r'"(csrc/\S+\.cpp)"', listing) if "dnnl" not in name]


def _edit(file: Path, pattern: str, replacement: str) -> None:
    text, count = re.subn(pattern, replacement, file.read_text(), flags=re.MULTILINE | re.DOTALL)
    if count != 1:
        raise ClusterError(f"vLLM's {file.name} has changed: it should match {pattern!r} once")
    file.write_text(text)
