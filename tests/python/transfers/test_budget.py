import asyncio
import contextvars
import threading

import pytest
import torch

import devguard


@pytest.mark.alone
def test_an_excess_names_the_lines_with_their_advice(program):
    written = program("""
        data, total = torch.ones(40, 2).cuda(), 0
        with devguard.budget(syncs=1):
            data.cpu()
            for x in data:
                total += x.sum().item()
        mean = total / 40
        """)
    with pytest.raises(devguard.DeviceError) as raised:
        written.run()
    assert str(raised.value).replace(str(written.path), "train.py").splitlines() == [
        "devguard: 41 syncs, over a budget of 1 sync",
        "  train.py:6 in <module>: 40 syncs",
        "    Fix, train.py:6:  total += x.sum().detach().double()",
        "    Fix, before train.py:7:  total = float(total)",
        "    This edit is unsafe: it could change the result.",
        "  train.py:4 in <module>: 1 sync",
    ]


@pytest.mark.parametrize(
    ("limits", "kept"),
    [
        ({"bytes": 1024, "syncs": 1, "copies": 1}, True),
        ({"bytes": " 1 KiB"}, True),
        ({"bytes": "1kB"}, False),
        ({"copies": 0}, False),
    ],
)
def test_limits_are_inclusive_and_leave_out_copies_within_a_gpu(limits, kept):
    work = devguard.budget(**limits)(lambda: torch.ones(256).cuda().clone())
    if kept:
        assert work().is_cuda
    else:
        with pytest.raises(devguard.DeviceError):
            work()


@pytest.mark.parametrize(
    "limits", [{}, {"bytes": "1 MX"}, {"bytes": "-1"}, {"syncs": -1}, {"syncs": "1"}]
)
def test_a_bad_limit_is_refused(limits):
    with pytest.raises(devguard.OptionError, match=r"budget\(\)"):
        devguard.budget(**limits)


def test_a_download_into_pageable_memory_is_a_sync():
    x = torch.ones(2).cuda()
    with pytest.raises(devguard.DeviceError, match="1 sync"), devguard.budget(syncs=0):
        torch.zeros(2).copy_(x, non_blocking=True)


def test_it_covers_a_task_that_changes_its_context():
    async def read(x):
        contextvars.ContextVar("other").set(1)
        x.item()

    x = torch.ones(1).cuda()
    with pytest.raises(devguard.DeviceError, match="1 sync"), devguard.budget(syncs=0):
        asyncio.run(read(x))


def test_the_programs_own_error_wins():
    with pytest.raises(KeyError), devguard.budget(syncs=0):
        {}[torch.ones(1).cuda().item()]


def test_it_counts_its_backward_pass_and_works_with_the_mode_off():
    loss = torch.ones(2, requires_grad=True).cuda().sum()
    devguard.configure(mode="off")
    with pytest.raises(devguard.DeviceError, match="1 copy"), devguard.budget(copies=0):
        loss.backward()


def test_it_follows_its_thread_or_task():
    x = torch.ones(1).cuda()
    with devguard.budget(syncs=0):
        other = threading.Thread(target=x.item)
        other.start()
        other.join()

    async def read():
        x.item()

    @devguard.budget(syncs=0)
    async def quiet():
        await asyncio.sleep(0.01)

    @devguard.budget(syncs=0)
    async def parent():
        await asyncio.create_task(read())

    async def main():
        return await asyncio.gather(quiet(), read(), parent(), return_exceptions=True)

    assert list(map(type, asyncio.run(main()))) == [type(None), type(None), devguard.DeviceError]


def test_record_has_only_what_happened_inside(program):
    written = program("""
        x = torch.ones(2).cuda()
        def read(times):
            for _ in range(times):
                x.numpy()
        read(1)
        with devguard.record() as report:
            read(2)
            so_far = report.findings[0].count
            read(1)
        read(4)
        with devguard.record() as empty:
            pass
        """)
    names = written.run()
    report, empty = names["report"], names["empty"]
    assert (names["so_far"], [finding.count for finding in report.findings]) == (2, [3])
    assert [(row.kind, row.count) for row in report.transfers] == [("d2h", 3), ("sync", 3)]
    assert (empty.findings, empty.transfers) == ([], [])
