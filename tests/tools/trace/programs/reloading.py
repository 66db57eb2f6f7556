"""Loads, launches and unloads four CUDA kernels, three times each, so that addresses are reused.

Kernel kN has N parameters, and the last is a buffer.
"""

from ctypes import CDLL, addressof, byref, c_void_p

driver = CDLL("libcuda.so.1")
context, buffer, module, kernel, null = (c_void_p() for _ in range(5))


def call(name, *arguments):
    assert getattr(driver, name)(*arguments) == 0, name


call("cuInit", 0)
call("cuDevicePrimaryCtxRetain", byref(context), 0)
call("cuCtxSetCurrent", context)
call("cuMemAlloc_v2", byref(buffer), c_void_p(4096))
for count in (1, 4, 7, 10) * 3:
    parameters = ",".join(f".param .u64 p{index}" for index in range(count))
    code = f".version 8.0\n.target sm_52\n.address_size 64\n.entry k{count}({parameters}){{ret;}}"
    call("cuModuleLoadData", byref(module), code.encode())
    call("cuModuleGetFunction", byref(kernel), module, f"k{count}".encode())
    values = (c_void_p * count)(*[addressof(null)] * (count - 1), addressof(buffer))
    call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, values, None)
    call("cuCtxSynchronize")
    call("cuModuleUnload", module)
