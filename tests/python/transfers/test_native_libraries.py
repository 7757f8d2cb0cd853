"""What the ledger sees of the CUDA calls that libraries other than torch make."""

from pathlib import Path

import pytest
import torch

from _devguard.commands.main import LIBRARY
from ledger_programs import ITEM, START, SYNC
from support import ROOT, stack

EXTENSION = """
#include <cuda_runtime_api.h>
extern "C" int download(void* to, const void* from) {
  return cudaMemcpyAsync(to, from, 8, cudaMemcpyDeviceToHost, nullptr) + cudaStreamSynchronize(nullptr);
}
"""
DOWNLOAD = "download(ctypes.c_void_p(pinned.data_ptr()), ctypes.c_void_p(x.data_ptr()))"
EIGHT_BYTES = {"d2h": (1, 8), **SYNC}


def test_an_extension_is_seen_however_it_is_linked_and_loaded(program, on_cuda, build_library):
    paths = {
        "lazy": build_library("lazy.so", EXTENSION, "-Wl,-z,lazy"),
        "sealed": build_library("sealed.so", EXTENSION, "-Wl,-z,now,-z,relro"),
        "no_plt": build_library("no_plt.so", EXTENSION, "-fno-plt"),
    }
    early = f"early = ctypes.CDLL({str(build_library('early.so', EXTENSION))!r})\n"
    calls = [f"ctypes.CDLL({str(path)!r}).{DOWNLOAD}  # {name}" for name, path in paths.items()]
    written = program("import ctypes, _ctypes\n" + early + START + "\n".join(calls) + f"""
early.{DOWNLOAD}  # early
_ctypes.dlclose(early._handle)
assert "early.so" not in open("/proc/self/maps").read()
ctypes.CDLL(early._name).{DOWNLOAD}  # reloaded
print(has_cupti(), pinned[:3].tolist())
""")  # fmt: skip
    run = on_cuda(written, "auto")
    assert (run.stdout, run.gaps) == ("False [1.0, 1.0, 0.0]\n", "")
    for name in (*paths, "early", "reloaded"):
        assert run.transfers(f"# {name}") == EIGHT_BYTES, name


def test_an_unbound_slot_leads_to_the_real_runtime(program, on_cuda, build_library):
    """Without a driver the real runtime fails, and the program must get that very answer."""
    source = '#include <cuda_runtime_api.h>\nextern "C" int wait_once() { return cudaStreamSynchronize(0); }'
    flags = {"default": [], "per thread": ["-DCUDA_API_PER_THREAD_DEFAULT_STREAM"]}
    paths = [build_library("lazy.so", source, "-Wl,-z,lazy", *more) for more in flags.values()]
    loader = build_library("loader.so", LOADER, links=None)
    written = program(f"""
        import ctypes, sys
        load = ctypes.CDLL({str(loader)!r}).load
        load.restype = ctypes.c_void_p
        one, other = (ctypes.CDLL(None, handle=load(path)) for path in {list(map(bytes, paths))})
        if "_devguard" in sys.modules: sys.modules["_devguard._native"].cuda_has_started("a test")
        print(one.wait_once(), other.wait_once(), one.wait_once())  # waits
        """)
    run = on_cuda(written, "imports", LD_PRELOAD=LIBRARY)
    assert run.stdout == written.launch(preload=False).stdout
    assert run.transfers("# waits") == {"sync": (3, 0)}


LOADER = """
#include <dlfcn.h>
extern "C" void* load(const char* path) { return dlopen(path, RTLD_LAZY); }
extern "C" int load_and_download(const char* path, void* to, const void* from) {
  return reinterpret_cast<int (*)(void*, const void*)>(dlsym(load(path), "download"))(to, from);
}
"""


def test_a_library_that_native_code_loads_causes_no_false_race(program, on_cuda, build_library):
    first, second = (bytes(build_library(name, EXTENSION)) for name in ("first.so", "second.so"))
    written = program(START + f"""
loader = ctypes.CDLL({str(build_library("loader.so", LOADER, links=None))!r})
run = lambda path: loader.load_and_{DOWNLOAD.replace("(", "(path, ", 1)}
pinned.copy_(x, non_blocking=True)
run({first})
pinned.sum()
print(budget(lambda: run({first})), budget(lambda: run({second})), budget(x.clone))
""")  # fmt: skip
    run = on_cuda(written, "imports")
    assert (run.races, run.stdout) == ([], "exceeded unchecked kept\n")
    assert "inside first.so were not counted" in run.gaps


def test_an_import_does_not_hide_what_native_code_has_loaded(program, on_cuda, build_library):
    written = program(START + f"""
loader = {load(build_library("loader.so", LOADER, links=None))}
def work():
    loader.load_and_{DOWNLOAD.replace("(", f"({bytes(build_library('late.so', EXTENSION))}, ", 1)}
    ctypes.CDLL("libm.so.6")
print(budget(work))
""")  # fmt: skip
    assert on_cuda(written, "imports").stdout == "unchecked\n"


VISITOR = """
#include <dlfcn.h>
extern "C" void visit(const char* path, void* to, const void* from) {
  void* library = dlopen(path, RTLD_LAZY);
  reinterpret_cast<int (*)(void*, const void*)>(dlsym(library, "download"))(to, from);
  dlclose(library);
}
"""


def test_a_library_that_has_come_and_gone_causes_no_false_verdict(program, on_cuda, build_library):
    written = program(START + f"""
visitor = {load(build_library("visitor.so", VISITOR, links=None))}
def visit(): visitor.{DOWNLOAD.replace("download(", f"visit({bytes(build_library('brief.so', EXTENSION))}, ")}
pinned.copy_(x, non_blocking=True)
visit()
pinned.sum()
try:
    with devguard.strict(): pinned.sum()
except devguard.DeviceError as error: print("may have been waited for" in str(error))
print(budget(visit), budget(x.clone))
""")  # fmt: skip
    run = on_cuda(written, "imports")
    assert (run.races, run.stdout) == ([], "True\nunchecked kept\n")


TAKES_GIL = """
#include <unistd.h>
extern "C" { int PyGILState_Ensure(); void PyGILState_Release(int); }
[[gnu::constructor]] void start() { usleep(500'000); PyGILState_Release(PyGILState_Ensure()); }
"""


def test_another_thread_may_load_a_library_that_takes_the_gil(program, on_cuda, build_library):
    written = program(START + f"""
import faulthandler, threading
load = {load(build_library("loader.so", LOADER, links=None))}.load
budget(x.clone)
faulthandler.dump_traceback_later(30, exit=True)
thread = threading.Thread(target=load, args=[{bytes(build_library("gil.so", TAKES_GIL, links=None))}])
thread.start()
while thread.is_alive(): budget(x.clone)
print("done")
""")  # fmt: skip
    assert on_cuda(written, "imports").stdout == "done\n"


def test_a_library_that_binds_its_own_function_keeps_it(program, on_cuda, build_library):
    own = build_library(
        "own.so", 'extern "C" int cudaDeviceSynchronize() { return 42; }', links=None
    )
    source = (
        'extern "C" { int cudaDeviceSynchronize(); int call() { return cudaDeviceSynchronize(); } }'
    )
    user = build_library("user.so", source, "-Wl,-z,lazy", links=own)
    loader = build_library("loader.so", LOADER.replace("LAZY", "LAZY | RTLD_DEEPBIND"), links=None)
    written = program(f"""
        import ctypes, sys
        load = {load(loader)}.load
        load.restype = ctypes.c_void_p
        user = ctypes.CDLL(None, handle=load({bytes(user)}))
        sys.modules["_devguard._native"].cuda_has_started("a test")
        print(user.call())
        """)
    assert on_cuda(written, "imports", LD_PRELOAD=LIBRARY).stdout == "42\n"


def test_a_function_that_ctypes_found_before_torch_is_noticed(program, on_cuda):
    runtime = next(Path(torch.__file__).parents[1].glob(f"nvidia/*/lib/{RUNTIME}"))
    written = program(START + "print(has_cupti())")
    written.path.write_text(
        f"import ctypes\n{load(runtime)}.cudaStreamSynchronize\n{written.source}"
    )
    assert on_cuda(written, "auto").stdout == "True\n"


def test_a_memset_through_ctypes_needs_cupti_unless_it_is_async(program, on_cuda):
    written = program(START + f"""
for name in "cudaMemsetAsync", b"cudaMemset":
    ctypes.CDLL({RUNTIME!r})[name]
    print(has_cupti())
""")  # fmt: skip
    assert on_cuda(written, "auto").stdout == "False\nTrue\n"


def test_cusolver_may_wait_unseen(program, on_cuda):
    written = program(START + """
import contextlib
def solve():
    with contextlib.suppress(RuntimeError): torch.linalg.qr(x.view(16, 16))
pinned.copy_(x, non_blocking=True)
solve()
pinned.sum()
print(budget(solve), budget(x.clone))
""")  # fmt: skip
    run = on_cuda(written, "imports")
    assert (run.races, run.stdout) == ([], "unchecked kept\n")
    assert run.gaps == "copies and syncs inside cuSOLVER were not counted without CUPTI"


def test_cupti_takes_over_after_the_first_call_into_cusolver(program, on_cuda):
    written = program(START + """
import contextlib
for _ in range(100): x + x
before = has_cupti()
with contextlib.suppress(RuntimeError): torch.linalg.qr(x.view(16, 16))
x + x
print(before, has_cupti())
""")  # fmt: skip
    assert on_cuda(written, "auto").stdout == "False True\n"


def test_torchvision_leaves_a_gap_only_where_nvjpeg_is_called(program, on_cuda, build_library):
    packages = Path(pytest.importorskip("torchvision").__file__).parents[1]
    nvjpeg = next(packages.glob("torchvision.libs/libnvjpeg*"), None) or pytest.skip("no nvJPEG")
    source = 'extern "C" { int nvjpegDecodeBatched(...); int decode() { return nvjpegDecodeBatched(0L, 0L, 0L, 0L, 0L, 0L); } }'
    written = program(f"""import torchvision\n{START}
decode = {load(build_library("decoder.so", source, links=nvjpeg))}.decode
print(budget(x.clone), budget(decode), budget(x.clone), decode())
""")  # fmt: skip
    run = on_cuda(written, "imports")
    assert run.stdout == "kept unchecked kept 2\n"  # NVJPEG_STATUS_INVALID_PARAMETER
    assert run.gaps == "copies and syncs inside nvJPEG were not counted without CUPTI"


DRIVER = (
    'extern "C" [[gnu::weak]] int cuCtxSynchronize();\nint wait() { return cuCtxSynchronize(); }'
)
UNWRAPPED = "#include <cuda_runtime_api.h>\nint copy() { return cudaMemcpy3D(nullptr); }"
TABLE = "#include <cuda_runtime_api.h>\ncudaError_t (*table[])() = {cudaDeviceSynchronize};"
KEPT = """
#include <cuda_runtime_api.h>
cudaError_t (*kept)();
[[gnu::constructor]] void keep() { kept = cudaDeviceSynchronize; cudaGetLastError(); }
"""
FREES = 'extern "C" [[gnu::weak]] int cuMemFree_v2(long);\nint drop() { return cuMemFree_v2(0); }'
FINDS = '#include <dlfcn.h>\nvoid* find() { return dlsym(nullptr, "cudaDeviceSynchronize"); }'
MIXED = f"#include <cuda_runtime_api.h>\n{FINDS}\nint record() {{ return cudaEventRecord(0); }}"
CFFI = 'import cffi; cffi.FFI().cdef("int cudaStreamSynchronize(void*);")'
RUNTIME = f"libcudart.so.{(torch.version.cuda or '').partition('.')[0]}"
# How each library's name ends in the report, and code that starts to use it.
BEYOND_SLOTS = {
    "static.so": lambda build: load(build("static.so", EXTENSION, links=static_runtime())),
    "driver.so": lambda build: load(build("driver.so", DRIVER, links=None)),
    "unwrapped.so": lambda build: load(build("unwrapped.so", UNWRAPPED)),
    "libtorch_insight.so": lambda build: load(
        build("libtorch_insight.so", EXTENSION, links=static_runtime())
    ),
    "table.so": lambda build: load(build("table.so", TABLE)),
    "kept.so": lambda build: load(build("kept.so", KEPT)),
    "frees.so": lambda build: load(build("frees.so", FREES, links=None)),
    "finds.so": lambda build: load(build("finds.so", FINDS, links=None)),
    "mixed.so": lambda build: load(build("mixed.so", MIXED)),
    "cffi": lambda build: pytest.importorskip("cffi") and CFFI,
    "ctypes": lambda build: f"ctypes.CDLL({RUNTIME!r}).cudaStreamSynchronize",
    "cuda.bindings": lambda build: pytest.importorskip("cuda.bindings") and BINDINGS,
    "-gnu.so": lambda build: load(next(stack("cupy", True).glob("*/cuda/api/runtime.*.so"))),
    "xla_cuda_plugin.so": lambda build: load(next(stack("jax").glob("*/*/xla_cuda_plugin.so"))),
}
BINDINGS = """
from cuda.bindings.driver import cuStreamQuery
import contextlib
with contextlib.suppress(RuntimeError): cuStreamQuery(0)
"""


def load(path):
    return f"ctypes.CDLL({str(path)!r})"


def static_runtime():
    return next(ROOT.glob("build/cuda/*/*/lib/libcudart_static.a"), "libcudart_static.a")


@pytest.mark.parametrize("name", BEYOND_SLOTS)
def test_a_library_beyond_the_slots_needs_cupti(program, on_cuda, build_library, name):
    written = program(START + f"""
before = has_cupti()
{BEYOND_SLOTS[name](build_library)}
print(before, has_cupti())
with torch.profiler.profile():
    x[0].item()  # item
    print(budget(x.clone))
    pinned.copy_(x, non_blocking=True)
    pinned.sum()
""")  # fmt: skip
    run = on_cuda(written, "auto")
    assert (run.stdout, run.races) == ("False True\nunchecked\n", [])
    assert run.transfers("# item") == ITEM
    assert f"{name} were not counted: torch.profiler had CUPTI" in run.gaps


def test_a_library_whose_file_is_gone_is_still_examined(program, on_cuda, build_library):
    path = build_library("gone.so", EXTENSION, links=static_runtime())
    written = program(f"import ctypes, os\n{load(path)}\nos.remove({str(path)!r})\n{START}")
    assert "gone.so were not counted" in on_cuda(written, "imports").gaps


def test_ctypes_works_while_python_shuts_down(program):
    run = program("""
        import ctypes, os
        class Handle:
            def __del__(self, libc=ctypes.CDLL(None)): libc.write(1, b"closed", 6)
        os.handle = Handle()
        """).launch()
    assert (run.stdout, run.stderr) == ("closed", "")
