"""An error that the program handles itself is left alone. Anything else is repaired."""

import textwrap

import pytest
import torch

import devguard

HANDLED = {
    "except": "try: FAULT\nexcept RuntimeError: pass",
    "base class": "try: FAULT\nexcept Exception as error: print(error)",
    "bare": "try: FAULT\nexcept: pass",
    "tuple": "try: FAULT\nexcept (KeyError, builtins.RuntimeError): pass",
    "second clause": "try: FAULT\nexcept KeyError: raise\nexcept RuntimeError: pass",
    "variable": "kinds = (RuntimeError,)\ntry: FAULT\nexcept kinds: pass",
    "computed": "try: FAULT\nexcept type(RuntimeError()): pass",
    "raises only sometimes": "try: FAULT\nexcept RuntimeError:\n    if a is b: raise",
    "outside a finally": "try:\n    try: FAULT\n    finally: a.sum()\nexcept RuntimeError: pass",
    "outside a with": "try:\n    with torch.no_grad(): FAULT\nexcept RuntimeError: pass",
    "loop": "for _ in range(2):\n    try: FAULT\n    except RuntimeError: continue",
    "suppress": "with contextlib.suppress(RuntimeError), torch.no_grad(): FAULT",
    "pytest.raises": "with pytest.raises(RuntimeError, match='same device'): FAULT",
    "assertRaises": "with unittest.TestCase().assertRaises(RuntimeError): FAULT",
    "except*": "try: FAULT\nexcept* RuntimeError: pass",
    "generator expression": "try: list(FAULT for _ in 'x')\nexcept Exception: pass",
    "comprehension": "try: [FAULT for _ in 'x']\nexcept Exception: pass",
    "translated": "try:\n    try: FAULT\n    except RuntimeError as e: raise KeyError from e\nexcept KeyError: pass",
    "either class": "try: FAULT\nexcept (RuntimeError if a is not b else KeyError): pass",
    "generator-based manager": "@contextlib.contextmanager\ndef quiet():\n    try: yield\n    except RuntimeError: pass\nwith quiet(): FAULT",
    "class-based manager": "class Quiet:\n    def __enter__(self): pass\n    def __exit__(self, *error): return True\nwith Quiet(): FAULT",
    "exit stack": "with contextlib.ExitStack() as stack:\n    stack.enter_context(contextlib.suppress(RuntimeError))\n    FAULT",
    "pattern at the end": "with pytest.raises(RuntimeError, match='(?s)^(?!.*devguard)'): FAULT",
}
NOT_HANDLED = {
    "other type": "try: FAULT\nexcept (KeyError, builtins.TypeError): pass",
    "other type in a variable": "kinds = KeyError\ntry: FAULT\nexcept kinds: pass",
    "finally": "try: FAULT\nfinally: a.sum()",
    "re-raises": "try: FAULT\nexcept RuntimeError as error:\n    print(error)\n    raise",
    "raises another": "try: FAULT\nexcept Exception as error: raise KeyError from error",
    "with": "with torch.no_grad(): FAULT",
    "suppress of another type": "with contextlib.suppress(KeyError): FAULT",
    "in the handler": "try: raise KeyError\nexcept Exception: FAULT",
    "in else": "try: a.sum()\nexcept RuntimeError: pass\nelse: FAULT",
    "generator": "def items(): yield FAULT\nlist(items())",
    "except* of another type": "try: FAULT\nexcept* KeyError: pass",
    "translated to another type": "try:\n    try: FAULT\n    except RuntimeError: raise KeyError\nexcept RuntimeError: pass",
    "manager that cleans up": "@contextlib.contextmanager\ndef timed():\n    try: yield\n    finally: a.sum()\nwith timed(): FAULT",
    "caller that fails": "def inner(): FAULT\ntry: inner()\nexcept Exception as e:\n    print(e)\n    sys.exit(1)",
    "caller that raises SystemExit": "def inner(): FAULT\ntry: inner()\nexcept Exception: raise SystemExit('no')",
    "caller that ends as if uncaught": "def inner(): FAULT\ntry: inner(); return\nexcept Exception: sys.excepthook(*sys.exc_info())\nsys.exit()",
    "pool": "with ThreadPoolExecutor() as pool: pool.submit(lambda: FAULT).result()",
    "pool with another handler": "try: ThreadPoolExecutor().submit(lambda: FAULT).result()\nexcept KeyError: pass",
    "task": "async def job(): FAULT\nasyncio.run(job())",
}
# In each, inner() has the fault.
FURTHER_OUT = {
    "narrow": "try: inner()\nexcept RuntimeError: pass",
    "broad": "try: inner()\nexcept Exception as error: print(error)",
    "bare": "try: inner()\nexcept: pass",
    "raises only sometimes": "try: inner()\nexcept Exception as e:\n    if 'device' not in str(e): raise",
    "finally that returns": "try: inner()\nfinally: return",
    "suppress": "with contextlib.suppress(Exception): inner()",
    "manager as a decorator": "@contextlib.contextmanager\ndef quiet():\n    try: yield\n    except Exception: pass\nquiet()(inner)()",
    "exit with success": "def run():\n    try: inner()\n    except Exception: sys.exit(0)\nwith pytest.raises(SystemExit): run()",
    "SystemExit with success": "def run():\n    try: inner()\n    except Exception: raise SystemExit\nwith pytest.raises(SystemExit): run()",
    "shows it and goes on": "try: inner()\nexcept Exception: sys.excepthook(*sys.exc_info())",
    "around a future": "try: ThreadPoolExecutor().submit(inner).result()\nexcept Exception: pass",
    "later, around a future": "with ThreadPoolExecutor() as pool: future = pool.submit(inner)\ntry: future.result()\nexcept RuntimeError: pass",
    "a future's exception": "ThreadPoolExecutor().submit(inner).exception()",
    "suppress around a future": "with contextlib.suppress(Exception): ThreadPoolExecutor().submit(inner).result()",
    "gathered exceptions": "async def job(): inner()\nasync def ask(): await asyncio.gather(job(), return_exceptions=True)\nasyncio.run(ask())",
    "around an event loop": "async def job(): inner()\ntry: asyncio.run(job())\nexcept Exception: pass",
    "around a task": "async def job(): inner()\nasync def wait():\n    try: await asyncio.create_task(job())\n    except Exception: pass\nasyncio.run(wait())",
    "around a task's thread": "async def wait():\n    try: await asyncio.to_thread(inner)\n    except Exception: pass\nasyncio.run(wait())",
}
PROBES = {
    "caller": "try: probe()\nexcept Exception as error: found = error",
    "future": "found = ThreadPoolExecutor().submit(probe).exception()",
    "task": "async def job(): probe()\nasync def ask(): return await asyncio.gather(job(), return_exceptions=True)\n(found,) = asyncio.run(ask())",
}
IMPORTS = (
    "import asyncio, builtins, contextlib, pytest, sys, unittest\n"
    "from concurrent.futures import ThreadPoolExecutor\n"
)


def write(program, body):
    body = textwrap.indent(body.replace("FAULT", "results.append(a + b)"), "    ")
    return program(
        f"{IMPORTS}def main(a, b):\n{body}\n"
        "results = []\n"
        "for _ in range(2): main(torch.ones(2).cuda(), torch.ones(2))"
    )


@pytest.mark.parametrize("mode", ["migrate", "strict"])
@pytest.mark.parametrize("case", HANDLED)
def test_handled_errors_reach_their_handler(program, case, mode):
    devguard.configure(mode=mode)
    working = write(program, HANDLED[case])
    assert working.run()["results"] == []
    assert (working.findings, working.warnings) == ([], [])


@pytest.mark.parametrize("case", NOT_HANDLED)
def test_other_errors_are_repaired(program, case):
    broken = write(program, NOT_HANDLED[case])
    assert [result.tolist() for result in broken.run()["results"]] == [[2, 2], [2, 2]]
    assert broken.finding.count == 2


@pytest.mark.parametrize("case", FURTHER_OUT)
def test_a_handler_further_out_runs_and_the_fault_is_reported(program, case):
    working = write(program, f"def inner(): FAULT\n{FURTHER_OUT[case]}")
    assert working.run()["results"] == []
    assert (working.finding.action, working.finding.count) == ("raised", 2)


@pytest.mark.parametrize(("caught", "result"), [("RuntimeError", "fallback"), ("KeyError", "4.0")])
def test_a_handler_in_the_parent_of_a_worker_process_runs(program, caught, result):
    run = program(f"""
        from concurrent.futures import ProcessPoolExecutor
        def job(): return (torch.ones(2).cuda() + torch.ones(2)).sum().item()
        def wait(future):
            try: return future.result()
            except {caught}: return "fallback"
        with ProcessPoolExecutor(1, torch.multiprocessing.get_context("fork")) as pool:
            print(wait(pool.submit(job)))
        """).launch()
    assert run.stdout.strip() == result, run.stderr


def test_a_stray_gradient_of_a_pass_that_a_worker_has_started_is_repaired(program):
    names = program("""
        from concurrent.futures import ThreadPoolExecutor
        class Host(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())
            backward = staticmethod(lambda context, gradient: gradient.cpu())
        x = torch.ones(2, device="cuda", requires_grad=True)
        ThreadPoolExecutor().submit(lambda: Host.apply(x).sum().backward()).result()
        """).run()
    assert names["x"].grad.tolist() == [1, 1]


def test_autograds_thread_is_no_worker(program):
    names = program("""
        from torch.utils.checkpoint import checkpoint
        x = torch.ones(2, device="cuda", requires_grad=True)
        checkpoint(lambda x: x.to("cuda:63") * x, x, use_reentrant=False).sum().backward()
        """).run()
    assert names["x"].grad.tolist() == [2, 2]


@pytest.mark.parametrize("case", PROBES)
def test_a_probe_finds_no_absent_gpu(program, case):
    probing = program(f"{IMPORTS}def probe(): torch.zeros(1, device='cuda:63')\n{PROBES[case]}")
    assert isinstance(probing.run()["found"], RuntimeError)
    assert probing.finding.rule == "missing-device"


def test_a_test_that_asks_for_the_error_gets_no_finding(program):
    working = write(program, "def inner(): FAULT\nwith pytest.raises(RuntimeError): inner()")
    assert (working.run()["results"], working.findings) == ([], [])


def test_strict_mode_reports_what_a_handler_further_out_swallows(program):
    working = write(program, "def inner(): FAULT\ntry: inner()\nexcept RuntimeError: pass")
    with pytest.raises(devguard.DeviceError, match="mixed-devices"), devguard.strict():
        working.run()


def test_a_doctest_that_shows_the_error_passes(program):
    names = program("""
        import doctest
        try: x.numpy()
        except TypeError as error: text = str(error)
        example = f">>> x.numpy()\\nTraceback (most recent call last):\\nTypeError: {text}\\n"
        test = doctest.DocTestParser().get_doctest(example, {"x": x}, "example", None, 0)
        result = doctest.DocTestRunner().run(test)
        """).run(x=torch.ones(2).cuda())
    assert tuple(names["result"]) == (0, 1)


def test_a_handled_error_carries_the_hint(program):
    names = program("""
        try:
            x.numpy()
        except TypeError as error:
            note = error.__notes__[0]
        """).run(x=torch.ones(2).cuda())
    assert "x.cpu().numpy()" in names["note"]


def test_a_handler_in_a_library_below_the_site_counts(program):
    library = program(
        """
        def add(a, b): return a + b
        def add_or_none(a, b):
            try: return add(a, b)
            except RuntimeError: return None
        """,
        "site-packages/library.py",
    ).run()
    user = program("""
        results = [f(torch.ones(2).cuda(), torch.ones(2)) for f in (add, add_or_none)]
        """)
    first, second = user.run(**library)["results"]
    assert (first.tolist(), second, user.finding.count) == ([2, 2], None, 1)
