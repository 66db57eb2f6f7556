"""Compiles the tracing libraries on first use, and keeps them where nobody else can change them.

The one for CUDA needs NVIDIA's CUPTI and headers, which come from wheels or from a toolkit.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import stat
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from platformdirs import user_cache_path

from syncd.errors import NotSupported
from syncd.tools.trace.records import c_enumerators
from syncd.util.durable import write_atomically

SOURCES = Path(__file__).with_name("native")
_COMMON_SOURCES = ("recorder.c", "calls.c", "sites.c", "python_stack.c")
_FLAGS = (
    *("-std=gnu11", "-D_GNU_SOURCE", "-O2", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"),
    # `syncctl debug` reads the layer's structures through gdb.
    "-g",
    # Loaders unload their layers while drivers' threads may still call back.
    "-Wl,-z,nodelete",
    *c_enumerators(),
)
_COMPILE_SECONDS = 300
_COMPILER_ADVICE = "Install a C compiler (Debian: `apt install gcc libc6-dev`), or name one in CC."

Api = Literal["opencl", "cuda"]

_HEADERS = ("cupti.h", "cuda.h", "driver_types.h", "crt/host_defines.h")
_DRIVER_DEVICES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))
_SYSTEM_TOOLKITS = (Path("/usr/local/cuda"), Path("/opt/cuda"), Path("/usr"))
_WHEELS_OF_CUDA_12 = ("cuda_cupti", "cuda_runtime", "cuda_nvcc")
# The number is CUDA's. A toolkit has a second name with the year, such as libcupti.so.2024.1.1.
_LIBRARY_NAME = re.compile(r"libcupti\.so\.[0-9]{1,2}(\.[0-9]+)*")
_OLDEST_MAJOR = 12
_QUERY_SECONDS = 20
# A child asks, so that no vendor's library is loaded here. The call needs no cuInit.
_PRINT_DRIVER_VERSION = """
import ctypes
version = ctypes.c_int()
ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
print(version.value)
"""


class CompileFailed(NotSupported):
    """The compiler ran, and refused the sources or their headers."""


def build_library(api: Api, scratch: Path, options: Sequence[str] = ()) -> Path:
    """Return the cached library, or compile it. It stays in `scratch` if no cache is safe."""
    cache, prefix = _private_cache(), f"{api}-{_fingerprint(options)}"
    for cached in cache.glob(f"{prefix}-*.so") if cache else ():
        with suppress(OSError):
            if cached.stem == f"{prefix}-{_digest(cached.read_bytes())}":
                return cached
    library = scratch / f"{api}.so"
    compile_library(api, library, options)
    if cache:
        code = library.read_bytes()
        cached = cache / f"{prefix}-{_digest(code)}.so"
        with suppress(OSError):
            write_atomically(cached, code, mode=0o500)
            return cached
    return library


def compile_library(api: Api, target: Path, options: Sequence[str] = ()) -> None:
    compiler = _compiler()
    sources = [*(SOURCES / name for name in _COMMON_SOURCES), *sorted(SOURCES.glob(f"{api}_*.c"))]
    command = [*compiler, *_FLAGS, "-o", str(target), *map(str, sources), *options, "-ldl"]
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMPILE_SECONDS
        )
    except OSError as error:
        raise NotSupported(
            f"tracing needs a C compiler the first time, and {compiler[0]} cannot be run: "
            f"{error.strerror}",
            _COMPILER_ADVICE,
        ) from error
    except subprocess.TimeoutExpired as error:
        raise NotSupported(
            f"{compiler[0]} did not finish the tracing library", _COMPILER_ADVICE
        ) from error
    if result.returncode or not target.exists():
        lines = result.stderr.decode(errors="replace").splitlines()
        cause = next(
            (line for line in lines if "error" in line), lines[-1] if lines else "no output"
        )
        raise CompileFailed(
            f"{compiler[0]} cannot build the tracing library: {cause}", _COMPILER_ADVICE
        )


def _compiler() -> list[str]:
    try:
        named = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise NotSupported(f"CC is not a command: {error}", _COMPILER_ADVICE) from error
    return named or [next(filter(shutil.which, ("cc", "gcc", "clang")), "cc")]


def _fingerprint(options: Sequence[str]) -> str:
    """Hash the sources and the machine type, since machines may share a home folder."""
    machine = repr((platform.machine(), platform.libc_ver(), _FLAGS, tuple(options)))
    sources = (path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]")))
    return _digest(b"".join(sources) + os.fsencode(machine))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def _private_cache() -> Path | None:
    """Return the cache folder, unless others could plant code there for the user to run."""
    try:
        folder = user_cache_path("syncd") / "trace"
        for each in reversed([folder, folder.parent, folder.parent.parent]):
            each.mkdir(0o700, parents=True, exist_ok=True)
        folder = folder.resolve()
        is_safe = (
            folder.stat().st_uid == os.geteuid()
            and not folder.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            and not any(map(_others_can_replace_entries, folder.parents))
        )
        # Loaders split their list of layers at colons.
        is_usable = ":" not in str(folder) and not os.statvfs(folder).f_flag & os.ST_NOEXEC
    except (OSError, RuntimeError):
        return None
    return folder if is_safe and is_usable else None


def _others_can_replace_entries(folder: Path) -> bool:
    status = folder.stat()
    # Many systems give each user a group of their own, and make folders writable by it.
    shared_group = status.st_mode & stat.S_IWGRP and status.st_gid != os.geteuid()
    is_open = bool(shared_group or status.st_mode & stat.S_IWOTH)
    return status.st_uid not in (0, os.geteuid()) or (is_open and not status.st_mode & stat.S_ISVTX)


class CudaVersion(NamedTuple):
    major: int
    minor: int

    @classmethod
    def of(cls, number: int) -> "CudaVersion":
        """CUDA writes 12.4 as 12040."""
        return cls(number // 1000, number % 1000 // 10)

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class Cupti(NamedTuple):
    library: Path
    headers: dict[str, Path]  # The include folder of each header.


def has_cuda_driver() -> bool:
    return any(device.exists() for device in _DRIVER_DEVICES)


def driver_version() -> CudaVersion:
    """The newest CUDA that the driver supports."""
    command = [sys.executable, "-I", "-S", "-c", _PRINT_DRIVER_VERSION]
    try:
        printed = subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=_QUERY_SECONDS
        )
        return CudaVersion.of(int(printed))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise NotSupported(
            "NVIDIA's libcuda.so.1 cannot be loaded", "Name its folder in LD_LIBRARY_PATH."
        ) from error


def build_injection(command: Sequence[str], scratch: Path) -> Path:
    """Raises NotSupported, which says what to install."""
    driver = driver_version()
    cupti = find_cupti(command, driver)
    try:
        return build_library("cuda", scratch, compiler_options(cupti))
    except CompileFailed as error:
        raise NotSupported(
            f"with {cupti.library}, {error.message}", _cupti_advice(driver)
        ) from error


def find_cupti(command: Sequence[str], driver: CudaVersion) -> Cupti:
    """A driver works with the CUPTI of its own major version, and with older ones."""
    if driver.major < _OLDEST_MAJOR:
        raise NotSupported(
            f"NVIDIA's driver supports CUDA {driver}, and tracing needs {_OLDEST_MAJOR} or newer",
            "Upgrade the driver to release 525 or later.",
        )
    problems = []
    for roots in _installations(command):
        library = next((found for root in roots for found in _libraries_under(root)), None)
        if library is None:
            continue
        major = int(library.name.split(".")[2])
        headers = {
            header: root / "include"
            for root in roots
            for header in _HEADERS
            if os.access(root / "include" / header, os.R_OK)
        }
        if major < _OLDEST_MAJOR:
            problems.append(f"{library} is too old, since tracing needs {_OLDEST_MAJOR} or newer")
        elif major > driver.major:
            problems.append(f"{library} is too new for the driver, which supports CUDA {driver}")
        elif missing := [header for header in _HEADERS if header not in headers]:
            problems.append(f"{library} lacks the header {missing[0]}")
        else:
            return Cupti(library, headers)
    problems.append("NVIDIA's CUPTI library and its headers were not found")
    raise NotSupported(problems[0], _cupti_advice(driver))


def _cupti_advice(driver: CudaVersion) -> str:
    names = (
        ("cupti-cu12", "runtime-cu12", "nvcc-cu12")
        if driver.major == _OLDEST_MAJOR
        else ("cupti", "runtime", "crt")
    )
    # Not every minor version has wheels, so they are bounded and not pinned.
    wheels = " ".join(f"'nvidia-cuda-{name}<{driver.major}.{driver.minor + 1}'" for name in names)
    toolkit = f"name a CUDA {driver.major} toolkit in CUDA_HOME"
    return f"Run `pip install {wheels}` in an active virtual environment, or {toolkit}."


def compiler_options(cupti: Cupti) -> list[str]:
    folders = [
        each for each in dict.fromkeys(cupti.headers.values()) if each != Path("/usr/include")
    ]
    return [
        *(option for folder in folders for option in ("-isystem", str(folder))),
        "-DDRIVER_ERRORS=" + _error_names(cupti, "cuda.h", "CUDA_ERROR_"),
        "-DRUNTIME_ERRORS=" + _error_names(cupti, "driver_types.h", "cudaError"),
        str(cupti.library),
        *("-Xlinker", "-rpath", "-Xlinker", str(cupti.library.parent)),
    ]


def _error_names(cupti: Cupti, header: str, prefix: str) -> str:
    text = (cupti.headers[header] / header).read_text(errors="replace")
    found = re.findall(rf"(?m)^\s*({prefix}\w+)\s*=\s*(\d+)", text)
    return "".join(f'{{{number},"{name}"}},' for name, number in found)


def _libraries_under(root: Path) -> Iterator[Path]:
    for pattern in ("lib64", "lib", "lib/*-linux-gnu"):
        found = sorted(root.glob(f"{pattern}/libcupti.so.*"))
        yield from (each for each in found if _LIBRARY_NAME.fullmatch(each.name))


def _installations(command: Sequence[str]) -> Iterator[list[Path]]:
    """Yield the folders of each CUDA installation, with the program's likeliest one first."""
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if os.environ.get(variable):
            yield _toolkit(Path(os.environ[variable]).absolute())
    for packages in _package_folders(command):
        for folder in sorted(packages.glob("nvidia/cu[0-9]*"), reverse=True):
            yield [folder]
        yield [packages / "nvidia" / wheel for wheel in _WHEELS_OF_CUDA_12]
    if compiler := shutil.which("nvcc"):
        yield _toolkit(Path(compiler).resolve().parent.parent)
    yield from map(_toolkit, _SYSTEM_TOOLKITS)


def _toolkit(root: Path) -> list[Path]:
    return [root, root / "extras" / "CUPTI", *root.glob("targets/*")]


def _package_folders(command: Sequence[str]) -> Iterator[Path]:
    """The command may belong to another Python environment than syncd does, and so may pip."""
    for program in filter(None, map(shutil.which, (command[0], "pip"))):
        yield from Path(program).absolute().parent.parent.glob("lib/python3*/site-packages")
    folders = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), *sys.path]
    yield from (Path(folder).absolute() for folder in folders if folder)
