"""CUDA to PTX and cubin, and what ptxas says about the result."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from tilesched.arch.target import Target
from tilesched.errors import CompileError, TargetError


@dataclass(frozen=True)
class Assembly:
    ptx: str
    cubin: bytes
    registers: int
    spilled_bytes: int
    warnings: tuple[str, ...]


@cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise CompileError(
            f"Building a kernel needs NVRTC, which did not load ({str(error).splitlines()[0]}). "
            "Install nvidia-cuda-nvrtc and cuda-bindings; macOS has neither. "
            "Declaring, scheduling and interpreting work without."
        ) from None
    return nvrtc


def version() -> str:
    _, major, minor = _library().nvrtcVersion()
    return f"{major}.{minor}"


def knows(target: Target) -> bool:
    return tuple(map(int, version().split("."))) >= target.nvrtc


def require(target: Target) -> None:
    if not knows(target):
        needed = ".".join(map(str, target.nvrtc))
        raise TargetError(
            f"{target} needs NVRTC {needed} or later, and this is {version()}. "
            f"Run: pip install 'nvidia-cuda-nvrtc>={needed},<14'"
        )


def assemble(source: str, target: str) -> Assembly:
    nvrtc = _library()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def fetch(what: str) -> bytes:
        buffer = b" " * getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1]
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)

    try:
        options = [f"--gpu-architecture={target}".encode(), b"-default-device", b"-w", b"--ptxas-options=-v"]
        options.append(b"--fmad=false")  # the thread program says which multiply-adds are fused
        options.append(b"--no-cache")  # a hit in NVRTC's own cache comes without the report of ptxas
        options.append(b"--minimal")  # without the declarations of textures and the device runtime, which take time
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch("ProgramLog").decode(errors="replace").rstrip("\0")
        if failed:
            raise CompileError(f"NVRTC {version()} rejected the kernel for {target}:\n{log[:2000]}")
        ptx, cubin = fetch("PTX").decode().rstrip("\0"), fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    registers, spills = (re.search(pattern, log) for pattern in (r"Used (\d+) registers", r"(\d+) bytes spill stores"))
    # These advisories mark a slow kernel: wgmma serialised, or a register budget ignored.
    warnings = dict.fromkeys(
        f"ptxas: {text}"
        for text in re.findall(r"Potential Performance Loss: (.*?)(?: in (?:the )?function '.*)?$", log, re.M)
    )
    return Assembly(ptx, cubin, int(registers[1]) if registers else 0, int(spills[1]) if spills else 0, tuple(warnings))
