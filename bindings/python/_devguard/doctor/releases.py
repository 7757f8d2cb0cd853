"""Facts about the releases of CUDA, and of the frameworks that do not record their own."""

import re

from _devguard.doctor.checks import Version, dotted

DRIVER_LIBRARIES = ("libcuda", "libnvidia-ml")
LOWEST_DRIVER = {
    8: "367.48",
    9: "384.81",
    10: "410.48",
    11: "450.80.02",
    12: "525.60.13",
    13: "580",
}
LOWEST_CAPABILITY = {9: (3, 0), 10: (3, 0), 11: (3, 5), 12: (5, 0), 13: (7, 5)}

# Each library's wheel, and the end of its soname in CUDA 11, 12 and 13 where that is fixed.
_LIBRARIES = {
    "libcudart": ("cuda-runtime", "11.0", "12", "13"),
    "libcublas": ("cublas", "11", "12", "13"),
    "libcublasLt": ("cublas", "11", "12", "13"),
    "libcufft": ("cufft", "10", "11", "12"),
    "libcurand": ("curand", "10", "10", "10"),
    "libcusolver": ("cusolver", "11", "11", "12"),
    "libcusparse": ("cusparse", "11", "12", "12"),
    "libnvrtc": ("cuda-nvrtc", "11.2", "12", "13"),
    "libcupti": ("cuda-cupti", "11.8", "12", "13"),
    "libnvJitLink": ("nvjitlink", "", "12", "13"),
    "libnvToolsExt": ("nvtx", "1", "1", ""),
    "libcufile": ("cufile", "", "0", "0"),
    "libcudnn": ("cudnn", "", "", ""),
    "libnccl": ("nccl", "", "", ""),
    "libcusparseLt": ("cusparselt", "", "", ""),
    "libnvshmem_host": ("nvshmem", "", "", ""),
}
_MAJORS = (11, 12, 13)

# From TensorFlow's table of tested builds: the first release to use each CUDA and cuDNN.
_TENSORFLOW: list[tuple[Version, Version, Version]] = [
    ((2, 18), (12, 5), (9, 3)),
    ((2, 16), (12, 3), (8, 9)),
    ((2, 15), (12, 2), (8, 9)),
    ((2, 14), (11, 8), (8, 7)),
    ((2, 12), (11, 8), (8, 6)),
    ((2, 5), (11, 2), (8, 1)),
    ((2, 4), (11, 0), (8, 0)),
    ((2, 1), (10, 1), (7, 6)),
    ((1, 13), (10, 0), (7, 4)),
    ((1, 5), (9, 0), (7,)),
    ((1, 3), (8, 0), (6,)),
    ((), (8, 0), (5, 1)),
]


def tensorflow_needs(version: Version) -> tuple[Version, Version]:
    return next((cuda, cudnn) for first, cuda, cudnn in _TENSORFLOW if version >= first)


def stem(name: str) -> str:
    return name.partition(".so")[0]


def is_cuda(name: str) -> bool:
    """Whether a file name is that of a library of the toolkit or the driver."""
    known = stem(name) in _LIBRARIES or stem(name) in DRIVER_LIBRARIES
    return ".so" in name and (known or name.startswith("libcudnn_"))


def soname(library: str, cuda: Version) -> str:
    if cuda < (10, 1) or (cuda[0] == 10 and library in ("libcudart", "libnvrtc", "libcupti")):
        return f"{library}.so.{dotted(cuda[:2])}"
    if cuda[0] == 10 or (cuda[:2] == (11, 0) and library == "libcusolver"):
        return f"{library}.so.10"
    endings = dict(zip(_MAJORS, _LIBRARIES[library][1:], strict=True))
    return f"{library}.so.{endings.get(cuda[0], cuda[0])}"


def cuda_of(name: str) -> list[Version]:
    """The releases of CUDA that have a library of this name."""
    ending = name.partition(".so.")[2]
    if re.fullmatch(r"[789]\.\d|10\.\d", ending) and not name.startswith("libcudnn"):
        return [tuple(map(int, ending.split(".")))]
    endings = _LIBRARIES.get(stem(name), ("",))[1:]
    return [(major,) for major, e in zip(_MAJORS, endings, strict=False) if e and e == ending]


def wheel_family(name: str) -> str:
    """The wheel that holds a library, without any `-cu12`, or "" if there is none."""
    row = _LIBRARIES.get("libcudnn" if name.startswith("libcudnn") else stem(name))
    return f"nvidia-{row[0]}" if row else ""


def wheel(name: str, major: int) -> str:
    # From CUDA 13 on, the toolkit's own wheels have no suffix.
    in_toolkit = any(_LIBRARIES.get(stem(name), ("",))[1:])
    return wheel_family(name) + ("" if major >= 13 and in_toolkit else f"-cu{major}")
