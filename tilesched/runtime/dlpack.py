"""Reading a DLPack capsule."""

import ctypes
from typing import Any

CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_WHOLE_NAMES = {
    6: "bool",
    8: "float8_e4m3",
    10: "float8_e4m3fn",
    12: "float8_e5m2",
    14: "float8_e8m0fnu",
    17: "float4_e2m1fn",
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address(capsule: Any) -> int:
    """The address alone, which takes less time than `read`."""
    tensor = _Tensor.from_address(_pointer_of(capsule, b"dltensor"))
    return int((tensor.data or 0) + tensor.byte_offset)


def read(capsule: Any) -> tuple[int, tuple[int, ...], tuple[int, ...] | None, str]:
    """The address, shape, strides and dtype. The capsule is not consumed, and must outlive their use."""
    tensor = _Tensor.from_address(_pointer_of(capsule, b"dltensor"))
    family = _FAMILIES.get(tensor.code, f"DLPack type {tensor.code} of ")
    dtype = _WHOLE_NAMES.get(tensor.code) or f"{family}{tensor.bits}"
    if tensor.lanes > 1:
        dtype += f"_x{tensor.lanes}"
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    return (tensor.data or 0) + tensor.byte_offset, tuple(tensor.shape[: tensor.ndim]), strides, dtype
