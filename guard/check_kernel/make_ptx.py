"""Prints the PTX of kernel.cu. `make ptx` runs it with the library of NVRTC that it names."""

import ctypes
import sys
from pathlib import Path

FOLDER = Path(__file__).parent


def main(library: str) -> None:
    nvrtc = ctypes.CDLL(library)
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    source = (FOLDER / "kernel.cu").read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernel.cu", 0, None, None)
    # The driver compiles PTX for any later GPU.
    flags = [b"--std=c++17", b"--gpu-architecture=compute_50", b"-I" + bytes(FOLDER.parents[1])]
    status = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * 3)(*flags))
    output = "ProgramLog" if status else "PTX"
    getattr(nvrtc, f"nvrtcGet{output}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{output}")(program, text)
    if status:
        sys.exit(text.value.decode())
    print(text.value.decode().rstrip())


if __name__ == "__main__":
    main(sys.argv[1])
