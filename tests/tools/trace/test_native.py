"""The C: no warnings, clean under the sanitizers, and true to the Khronos headers."""

import os
import re
import subprocess

import pytest

from syncd.errors import NotSupported
from syncd.tools.trace.libraries import (
    SOURCES,
    CudaVersion,
    compile_library,
    compiler_options,
    find_cupti,
)
from syncd.tools.trace.reading import read_trace
from syncd.tools.trace.recording import Rule, create_rules
from syncd.tools.trace.records import Run, create_records, open_records
from tests.support.programs import needs
from tests.support.tracing import OPENCL_HEADER, STRICT


@pytest.mark.parametrize(
    ("sanitizers", "programs"),
    [("address,undefined", ["idioms", "profiling", "threads"]), ("thread", ["threads"])],
)
def test_clean_under_sanitizers(trace_environment, c_program, tmp_path, sanitizers, programs):
    sanitize, layer, records = f"-fsanitize={sanitizers}", tmp_path / "layer.so", tmp_path / "r"
    compile_library("opencl", layer, [*STRICT, "-g", "-O1", sanitize])
    create_records(records, 2**24)
    create_rules(tmp_path / "rules", [Rule("add"), Rule("twice", 2)], 2**24)
    (tmp_path / "leaks").write_text("leak:libpocl\nleak:libLLVM\nleak:libclang\n")
    environment = os.environ | {
        "OPENCL_LAYERS": str(layer),
        "SYNCD_TRACE_RECORDS": str(records),
        "SYNCD_TRACE_RULES": str(tmp_path / "rules"),
        # GCC 13 and older can misread a thread's storage, and crash in the search for leaks.
        "ASAN_OPTIONS": "intercept_tls_get_addr=0",
        "LSAN_OPTIONS": f"suppressions={tmp_path / 'leaks'}:print_suppressions=0",
    }
    for name in programs:
        # Older sanitizers cannot cope with the address randomisation of newer kernels.
        command = ["setarch", "--addr-no-randomize", c_program(name, sanitize)]
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (run.returncode, run.stderr) == (0, "")
    with open_records(records) as stored:
        trace, _ = read_trace(stored, Run(sites={}))
    assert len(trace.processes) == len(programs) and trace.commands["timed"].sum() >= 400
    assert len(trace.dumped) >= 400


@needs("gcc")
def test_the_cuda_library_compiles_without_warnings(tmp_path):
    try:
        cupti = find_cupti(["true"], CudaVersion(99, 0))
    except NotSupported:
        pytest.skip("needs CUPTI")
    options = [*STRICT, "-O0", "-Wl,-z,defs", *compiler_options(cupti)]
    compile_library("cuda", tmp_path / "cuda.so", options)
    built = (tmp_path / "cuda.so").read_bytes()
    assert b"cudaErrorMemoryAllocation" in built and b"CUDA_ERROR_OUT_OF_MEMORY" in built


@needs("gcc", OPENCL_HEADER)
def test_slots_arities_and_constants_match_the_khronos_headers():
    table = (SOURCES / "opencl_calls.h").read_text()
    calls = re.findall(r"(?m)^(\w+)\((\d+), (\w+)(?:, (\d+))?", table)
    arities = [(name, int(n) + (3 if how == "COMMAND" else 0)) for how, _, name, n in calls if n]
    constants = re.findall(r"(CL_\w+) = (.+),", (SOURCES / "opencl_abi.h").read_text())
    errors = re.findall(r'\[(\d+)\] = "(\w+)"', (SOURCES / "opencl_errors.c").read_text())
    facts = [
        *(f"offsetof(cl_icd_dispatch, {name}) == {slot} * 8" for _, slot, name, _ in calls),
        *(f"sizeof {name}({','.join('0' * int(n))})" for name, n in arities),
        *(f"{name} == ({value})" for name, value in constants),
        *(f"{name} == -{number}" for number, name in errors),
    ]
    assert len(facts) > 300
    source = "#include <stddef.h>\n#include <CL/cl_layer.h>\n"
    source += "".join(f'_Static_assert({fact}, "");\n' for fact in facts)
    command = ["gcc", "-fsyntax-only", "-w", "-DCL_TARGET_OPENCL_VERSION=300", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def test_every_custom_call_has_its_wrapper():
    code = "".join(path.read_text() for path in SOURCES.glob("opencl_*.c"))
    listed = re.findall(r"CUSTOM\(\d+, (\w+)", (SOURCES / "opencl_calls.h").read_text())
    assert listed and sorted(listed) == sorted(re.findall(r"(?m)^WRAPPER\([^,]+, (\w+)", code))
