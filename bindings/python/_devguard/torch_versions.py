"""Every test of torch's version in Python. guard/compat/torch_versions.h has those in C++."""

import sys

# Those that have been tested. `make wheel` prebuilds for each, and `make test-releases` tests each.
RELEASES = (
    *("2.6.0", "2.7.0", "2.7.1", "2.8.0", "2.9.0", "2.9.1", "2.10.0", "2.11.0"),
    *("2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1", "2.15.0", "2.16.0"),
)
OLDEST = RELEASES[0].removesuffix(".0")


def release_of(version: str) -> str:
    """Without the variant, such as +cu128. A nightly keeps its suffix, and so is no release."""
    return version.partition("+")[0]


def is_before(version: str, other: str) -> bool:
    first, second = ([int(part) for part in text.split(".")[:2]] for text in (version, other))
    return first < second


def is_too_old(version: str) -> bool:
    return is_before(version, OLDEST)


def is_tested(version: str) -> bool:
    return release_of(version) in RELEASES


def index_build_has_cxx11_abi(release: str) -> bool:
    """Of the wheel that a plain `pip install` gets."""
    return not is_before(release, "2.7")


def generators_come_from_hooks() -> bool:
    """Otherwise torch.Generator("cuda") goes straight to CUDA, past the simulator."""
    return not is_before(sys.modules["torch"].__version__, "2.7")


def break_graph(kind: str, context: str, explanation: str, hint: str) -> None:
    """Raises the error that makes torch.compile run the current operator eagerly."""
    version, errors = sys.modules["torch"].__version__, sys.modules["torch._dynamo.exc"]
    if is_before(version, "2.7"):
        errors.unimplemented(f"{kind}: {context}. {explanation} {hint}")
    raise_error = errors.unimplemented_v2 if is_before(version, "2.10") else errors.unimplemented
    raise_error(gb_type=kind, context=context, explanation=explanation, hints=[hint])
