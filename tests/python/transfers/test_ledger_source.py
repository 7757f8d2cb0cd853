"""Where the ledger's events come from. Without a GPU, absent_gpu.cc answers torch's calls."""

from pathlib import Path

import pytest
import torch

from _devguard.commands.main import LIBRARY
from support import REAL_GPU, ROOT, read_report, stack

SYNC = {"sync": (1, 0)}
ITEM = {"d2h": (1, 4), **SYNC}
# has_cupti() asks in a way that devguard takes for no profiler's.
START = """
import ctypes, devguard
x, pinned = torch.ones(256).cuda(), torch.zeros(256).pin_memory()
cupti = ctypes.CDLL(next(l.split()[-1] for l in open("/proc/self/maps") if "/libcupti" in l))
subscribe = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(("cuptiSubscribe", cupti))
idle, handle = ctypes.cast(ctypes.CDLL(None).abs, ctypes.c_void_p), ctypes.c_void_p()
def has_cupti():
    if subscribe(ctypes.byref(handle), idle, None) != 0: return True
    cupti.cuptiUnsubscribe(handle)
    return False
def budget(work):
    try:
        with devguard.budget(syncs=0): work()
    except devguard.DeviceError as error:
        return "unchecked" if "cannot be checked" in str(error) else "exceeded"
    return "kept"
"""
if not REAL_GPU:
    START = START.replace('"/libcupti"', '"/libcupti_absent"')


def test_the_slots_show_torchs_calls_and_leave_cupti_free(program, on_cuda):
    written = program(START + """
host, side = torch.ones(256), torch.cuda.Stream()
y = host.cuda()  # upload
pinned.to("cuda", non_blocking=True)  # async
y.clone()  # clone
y.cpu()  # download
y[0].item()  # item
host.copy_(y, non_blocking=True)  # pageable
torch.cuda.synchronize()  # device
side.synchronize()  # stream
side.record_event().synchronize()  # event
y + y  # kernel
print(has_cupti())
""")  # fmt: skip
    run = on_cuda(written, "auto")
    assert (run.stdout, run.gaps) == ("False\n", "")
    assert run.transfers("# upload") == {"h2d": (1, 1024), **SYNC}
    assert run.transfers("# async") == {"h2d": (1, 1024)}
    assert run.transfers("# clone") == {"d2d": (1, 1024)}
    assert run.transfers("# download") == run.transfers("# pageable") == {"d2h": (1, 1024), **SYNC}
    assert run.transfers("# item") == ITEM
    assert [run.transfers(mark) for mark in ("# device", "# stream", "# event")] == [SYNC] * 3
    assert run.transfers("# kernel") == {}


def test_the_slots_show_a_race_and_every_way_of_waiting(program, on_cuda):
    written = program(START + """
side, main = torch.cuda.Stream(), torch.cuda.current_stream()
def poll(fence):
    while not fence.query(): pass
def through_side_stream():
    side.wait_stream(main)
    side.synchronize()
for wait in (torch.cuda.synchronize, x[0].item, through_side_stream, lambda: poll(main),
             lambda: main.record_event().synchronize(), lambda: poll(main.record_event())):
    pinned.copy_(x, non_blocking=True)  # awaited
    wait()
    pinned.sum()
pinned.copy_(x, non_blocking=True)  # racy
side.synchronize()
pinned.sum()
""")  # fmt: skip
    assert on_cuda(written, "imports").races == [written.line("# racy")]


@pytest.mark.parametrize("source", ["cupti", "auto"])
def test_counting_goes_on_during_and_after_torch_profiler(program, on_cuda, source):
    written = program(START + """
x[0].item()  # before
for _ in range(2):
    with torch.profiler.profile():
        x[0].item()  # during
        print(budget(x[0].item), budget(x.clone))
        pinned.copy_(x, non_blocking=True)  # first race
        pinned.sum()
    x[0].item()  # after
    print(budget(x[0].item), budget(x.clone))
pinned.copy_(x, non_blocking=True)  # second race
pinned.sum()
""")  # fmt: skip
    run = on_cuda(written, source)
    assert (run.stdout, run.gaps) == ("exceeded kept\n" * 4, "")
    assert run.transfers("# before") == ITEM
    assert run.transfers("# during") == run.transfers("# after") == {"d2h": (2, 8), "sync": (2, 0)}
    assert sorted(run.races) == [written.line("# first race"), written.line("# second race")]


def test_nothing_is_counted_twice_as_the_source_changes(program, on_cuda):
    written = program(START + """
for source in ["cupti", "auto", "cupti", "imports"] * 2:
    devguard.configure(ledger_source=source)
    print(int(has_cupti()), end="")
    x[0].item()  # item
    x.copy_(pinned, non_blocking=True)  # still known to be pinned
""")  # fmt: skip
    run = on_cuda(written, "auto")
    assert run.stdout == "10101010"
    assert run.transfers("# item") == {"d2h": (8, 32), "sync": (8, 0)}
    assert run.transfers("# still") == {"h2d": (8, 8192)}


@pytest.mark.skipif(REAL_GPU, reason="only the stand-in can hold a copy up")
@pytest.mark.parametrize(("old", "new"), [("imports", "cupti"), ("cupti", "imports")])
def test_a_call_during_which_the_source_changes_leaves_a_gap(program, on_cuda, old, new):
    written = program(START + f"""
import threading
devguard.configure(ledger_source="{old}")
@ctypes.CFUNCTYPE(None)
def change_source():
    other = threading.Thread(target=lambda: devguard.configure(ledger_source="{new}"))
    other.start(); other.join()
ctypes.c_void_p.in_dll(cupti, "during_copy").value = ctypes.cast(change_source, ctypes.c_void_p).value
print(budget(x.clone), budget(x.clone))
""")  # fmt: skip
    run = on_cuda(written, "auto")
    assert run.stdout == "unchecked kept\n"
    assert "may have gone uncounted" in run.gaps


def test_a_budget_takes_cupti_if_it_is_free(program, on_cuda):
    written = program(START + "print(has_cupti(), budget(x.clone), has_cupti())")
    assert on_cuda(written, "auto").stdout == "False kept True\n"


def test_counting_works_while_another_tool_holds_cupti(program, on_cuda):
    written = program(START + """
assert subscribe(ctypes.byref(handle), idle, None) == 0
devguard.configure(ledger_source="cupti", timeline="trace.json")
x[0].item()  # item
with devguard.strict(): print(budget(x[0].item), budget(x.clone))
""")  # fmt: skip
    run = on_cuda(written, "auto")
    assert (run.stdout, run.transfers("# item")) == ("exceeded kept\n", ITEM)
    assert run.gaps == "nothing was recorded while another tool, such as a profiler, held CUPTI"
    assert "timeline incomplete" in run.stderr


PROTON = """
import contextlib
from triton._C.libproton import proton
with contextlib.suppress(TypeError): proton.start()
"""


@pytest.mark.parametrize("tool", ["cupti.cuptiSubscribe", PROTON], ids=["ctypes", "proton"])
def test_steps_aside_before_a_tool_subscribes(program, on_cuda, tool):
    written = program(f"{START}\nbefore = has_cupti()\n{tool}\nprint(before, has_cupti())\nx[0].item()  # item")  # fmt: skip
    run = on_cuda(written, "cupti")
    assert (run.stdout, run.transfers("# item")) == ("True False\n", ITEM)


@pytest.mark.skipif(REAL_GPU, reason="only the stand-in tells, and overhead.py times the real one")
def test_cupti_is_detached_after_a_window_but_not_under_another_tool(program, on_cuda):
    written = program(START + """
detachments = ctypes.c_int.in_dll(cupti, "detachments")
devguard.configure(timeline="trace.json", timeline_steps="0")
print(has_cupti(), detachments.value)
torch.ones(1, requires_grad=True).sum().backward()
print(has_cupti(), detachments.value)
devguard.configure(ledger_source="cupti")
cupti.cuptiSubscribe
print(has_cupti(), detachments.value)
x[0].item()  # item
""")  # fmt: skip
    run = on_cuda(written, "auto")
    # An older CUPTI is not safe to attach again, so devguard only unsubscribes from it.
    once = int(tuple(map(int, torch.version.cuda.split("."))) >= (12, 6))
    assert (run.stdout, run.transfers("# item")) == (f"True 0\nFalse {once}\nFalse {once}\n", ITEM)


@pytest.mark.parametrize(("source", "copies"), [("auto", 1), ("cupti", 0)])
def test_proton_gets_the_copy_of_cupti_that_the_driver_serves(program, on_cuda, source, copies):
    pytest.importorskip("triton", minversion="3.6")
    written = program(START + """
import contextlib, os, triton
from triton._C.libproton import proton
own = os.environ["TRITON_CUPTI_LIB_PATH"] = triton.knobs.proton.cupti_lib_dir
with contextlib.suppress(RuntimeError): proton.finalize(proton.start("p", "shadow", "tree", "cupti", ""), "hatchet")
print(len({l.split()[-1] for l in open("/proc/self/maps") if own in l}), os.environ["TRITON_CUPTI_LIB_PATH"] == own)
""")  # fmt: skip
    assert on_cuda(written, source).stdout == f"{copies} True\n"


@pytest.mark.skipif(not REAL_GPU, reason="needs a GPU")
@pytest.mark.parametrize("source", ["auto", "cupti"])
def test_proton_sees_every_kernel(program, on_cuda, source):
    pytest.importorskip("triton")
    written = program("""
import json, triton.profiler as proton
x = torch.ones(256).cuda()
proton.start("profile")
for _ in range(5): (x + x)[0].item()  # item
proton.finalize()
kernels = json.load(open("profile.hatchet"))[0]["children"]
print(sum(kernel["metrics"]["count"] for kernel in kernels))
""")
    run = on_cuda(written, source)
    assert (run.stdout, run.transfers("# item")) == ("5\n", {"d2h": (5, 20), "sync": (5, 0)})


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


def test_a_library_that_has_come_and_gone_causes_no_false_race(program, on_cuda, build_library):
    written = program(START + f"""
visitor = {load(build_library("visitor.so", VISITOR, links=None))}
pinned.copy_(x, non_blocking=True)
visitor.{DOWNLOAD.replace("download(", f"visit({bytes(build_library('brief.so', EXTENSION))}, ")}
pinned.sum()
""")  # fmt: skip
    assert on_cuda(written, "auto").races == []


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


def test_a_forked_worker_runs_as_ever(program, on_cuda):
    written = program(START + """
loader = torch.utils.data.DataLoader(range(8), 4, num_workers=2, pin_memory=True)
print([batch.cuda().cpu().tolist() for batch in loader])  # loop
""")  # fmt: skip
    run = on_cuda(written, "auto")
    assert (run.stdout, run.gaps) == ("[[0, 1, 2, 3], [4, 5, 6, 7]]\n", "")
    assert run.transfers("# loop") == {"h2d": (2, 64), "d2h": (2, 64), "sync": (4, 0)}


def test_a_timeline_of_a_few_steps_has_cupti_only_for_those(program, on_cuda):
    written = program(START + """
weight = torch.ones(2, requires_grad=True)
for step in range(1, 7):
    weight.sum().backward()
    print(int(has_cupti()), end="")
    x[0].item()  # item
""")  # fmt: skip
    run = on_cuda(written, "auto", DEVGUARD_TIMELINE="trace.json", DEVGUARD_TIMELINE_STEPS="3-4")
    assert (run.stdout, run.transfers("# item")) == ("001100", {"d2h": (6, 24), "sync": (6, 0)})
    events = read_report(written.path.with_name("trace.json"))
    assert sum(event.get("cat") == "sync" for event in events) == 2
    assert sum(row["count"] for row in run.report["transfers"] if row["kind"] == "sync") == 7


def test_the_timeline_pauses_for_a_profiler(program, on_cuda):
    written = program(START + """
x[0].item()  # before
with torch.profiler.profile():
    x[0].item()  # during
""")  # fmt: skip
    run = on_cuda(written, "cupti", DEVGUARD_TIMELINE="trace.json")
    events = read_report(written.path.with_name("trace.json"))
    lines = {event["args"]["line"] for event in events if event.get("cat") == "sync"}
    assert written.line("# before") in lines
    assert written.line("# during") not in lines
    assert run.transfers("# during") == ITEM
    assert "nothing was recorded while torch.profiler had CUPTI" in run.gaps


def test_short_profiler_runs_leave_no_threads_behind(program, on_cuda):
    written = program(START + """
import os
from _devguard import _native
before = len(os.listdir("/proc/self/task"))
for _ in range(30):
    _native.yield_cupti("a profiler")
    _native.take_cupti_back()
print(len(os.listdir("/proc/self/task")) - before)
""")  # fmt: skip
    assert int(on_cuda(written, "cupti", DEVGUARD_TIMELINE="trace.json").stdout) <= 1


def test_a_forked_child_leaves_the_gpu_alone_in_a_window(program, on_cuda):
    written = program(START + """
import os
if os.fork() == 0:
    for _ in range(3):
        torch.ones(2, requires_grad=True).sum().backward()
        print(int(has_cupti()), end="", flush=True)
    os._exit(0)
os.wait()
""")  # fmt: skip
    run = on_cuda(written, "auto", DEVGUARD_TIMELINE="trace.json", DEVGUARD_TIMELINE_STEPS="2")
    assert "internal error" not in run.stderr
    assert REAL_GPU or run.stdout == "000"
