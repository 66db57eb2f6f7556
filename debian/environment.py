"""usage: environment.py ROOT

Builds the package's Python environment and its two programs under ROOT, and prints the
substitution variable that names the Debian packages which they need.
"""

import compileall
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import Distribution
from pathlib import Path
from py_compile import PycInvalidationMode

ENVIRONMENT = Path("/usr/lib/syncd")
# Not python3: the extension modules and the byte code fit one minor version.
PYTHON = f"python{sysconfig.get_python_version()}"
LIBRARIES = ENVIRONMENT / "lib" / PYTHON / "site-packages"
# With -I, the PYTHONPATH of a user's own jobs cannot replace our libraries.
PROGRAM = """\
#!{python} -I
import sys

from {module} import {function}

sys.exit({function}())
"""


def staged(root: Path, path: Path) -> Path:
    return root / path.relative_to("/")


def make_environment(folder: Path) -> None:
    """`venv` would write the build's folder into pyvenv.cfg and its activation scripts."""
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/python").symlink_to(f"/usr/bin/{PYTHON}")
    (folder / "pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")
    (folder / ".made-by-make-deb").write_text("apt owns this environment.\n")


def install_libraries(libraries: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*pip, "--target", libraries, "."], check=True, stdout=sys.stderr)
    for pattern in ("bin", "icalendar/tests", "numpy/**/tests", "numpy/random/lib", "pytools/test"):
        for folder in list(libraries.glob(pattern)):
            shutil.rmtree(folder)
    # These name the build's folder. Without a RECORD, pip also refuses to remove a library.
    for pattern in ("*.dist-info/direct_url.json", "*.dist-info/RECORD", "**/*.a", "**/.gitignore"):
        for file in list(libraries.glob(pattern)):
            file.unlink()
    for file in libraries.rglob("*"):
        if file.is_file():
            file.chmod(0o644)


def use_debians_fortran_runtime(libraries: Path) -> None:
    """Whoever passed on numpy's copies, which are under the GPL and LGPL, would owe the source."""
    multiarch = sysconfig.get_config_var("MULTIARCH")
    for copy in list(libraries.glob("numpy.libs/libgfortran-*.so.5*")):
        copy.unlink()
        copy.symlink_to(f"/usr/lib/{multiarch}/libgfortran.so.5")
    for copy in list(libraries.glob("numpy.libs/libquadmath-*")):
        copy.unlink()


def write_programs(folder: Path, libraries: Path) -> None:
    folder.mkdir(parents=True)
    ours = Distribution.at(next(libraries.glob("syncd-*.dist-info")))
    for entry in ours.entry_points.select(group="console_scripts"):
        python, program = ENVIRONMENT / "bin/python", folder / entry.name
        program.write_text(PROGRAM.format(python=python, module=entry.module, function=entry.attr))
        program.chmod(0o755)


def compile_libraries(libraries: Path) -> None:
    """Byte code is valid for one mtime of its source, and dpkg-deb caps mtimes at this one."""
    mtime = int(os.environ["SOURCE_DATE_EPOCH"])
    for source in libraries.rglob("*.py"):
        os.utime(source, (mtime, mtime))
    mode = PycInvalidationMode.TIMESTAMP  # Checking a hash would read the source at every start.
    if not compileall.compile_dir(libraries, ddir=LIBRARIES, quiet=2, invalidation_mode=mode):
        sys.exit(f"A module in {libraries} does not compile.")


def main(root: Path) -> None:
    libraries = staged(root, LIBRARIES)
    make_environment(staged(root, ENVIRONMENT))
    install_libraries(libraries)
    use_debians_fortran_runtime(libraries)
    write_programs(root / "usr/bin", libraries)
    compile_libraries(libraries)
    check = "import numpy.linalg, pyopencl; numpy.linalg.inv([[1]])"
    subprocess.run([staged(root, ENVIRONMENT) / "bin/python", "-IB", "-c", check], check=True)
    print(f"environment:Depends={PYTHON}, libgfortran5")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
