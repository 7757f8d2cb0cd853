import pytest

import devguard

START = """
x = torch.arange(8.0).cuda()
pinned, side, event = torch.zeros(2, 8).pin_memory(), torch.cuda.Stream(), torch.cuda.Event()
torch.cuda.synchronize()
torch.cuda._sleep(20_000_000)
"""
DOWN = "host = x.to('cpu', non_blocking=True)  # copy\n"
UP = "up = pinned[0].to('cuda', non_blocking=True)  # copy\n"
ON_SIDE = "with torch.cuda.stream(side):\n    "
SCRIPT = "script = torch.jit.CompilationUnit('def total(t):\\n  return t.sum()\\n')\n"
ARRAY = "array = pinned.numpy()\n"
INTO = "pinned[0].copy_(x, non_blocking=True)  # copy\n"
# Each sets `result` to 28 or 0, if the copy has been waited for.
RACES = {
    "operator": DOWN + "result = host.sum()  # access",
    "element": DOWN + "result = host[7].item() * 4  # access",
    "list": DOWN + "result = sum(host.tolist())  # access",
    "numpy": DOWN + "result = np.asarray(host).sum()  # access",
    "cast": DOWN + "wide = host.double()  # access\nresult = wide.sum()",
    "type_as": DOWN + "wide = host.type_as(torch.zeros(1).double())  # access\nresult = wide.sum()",
    "new_tensor": DOWN + "new = torch.zeros(1).new_tensor(host)  # access\nresult = new.sum()",
    "in a helper": "def load():\n    return x.to('cpu', non_blocking=True)  # copy\nresult = load().sum()  # access",
    "in place": DOWN + "result = host.mul_(1).sum()  # access",
    "same line": "result = x.to('cpu', non_blocking=True).numpy().sum()  # copy # access",
    "into a buffer": "pinned[1].copy_(x, non_blocking=True)  # copy\nresult = pinned.sum()  # access",
    "refill": UP + "pinned.fill_(1)  # access\nresult = up.sum()",
    "assign": UP + "pinned[0, 2] = 1  # access\nresult = up.sum()",
    "out": UP + "torch.ones(8, out=pinned[0])  # access\nresult = up.sum()",
    "out of a composite": UP + "torch.randn(8, out=pinned[0])  # access\nresult = up.sum()",
    "saved": "import io\nfile = io.BytesIO()\n" + DOWN
    + "torch.save(dict(w=host), file)  # access\nfile.seek(0)\nresult = torch.load(file)['w'].sum()",
    "deep copy": "import copy\n" + DOWN + "result = copy.deepcopy(host).sum()  # access",
    "early event": "event.record()\n" + DOWN + "event.synchronize()\nresult = host.sum()  # access",
    "wrong stream": ON_SIDE + DOWN + "x[0].item()\nresult = host.sum()  # access",
    "only the stream waits": ON_SIDE + DOWN
    + "torch.cuda.current_stream().wait_stream(side)\nresult = host.sum()  # access",
    "torch.ops": DOWN + "result = torch.ops.aten.sum.default(host)  # access",
    "another stream": ON_SIDE + UP + "result = up.sum()  # access",
    "first of many": DOWN + "more = [x.to('cpu', non_blocking=True) for _ in range(200)]\nresult = host.sum()  # access",
    "third stream": ON_SIDE + UP + "torch.cuda.current_stream().wait_stream(side)\n"
    + "with torch.cuda.stream(torch.cuda.Stream()):\n    result = up.sum()  # access\ntorch.cuda.synchronize()",
    "dlpack": DOWN + "result = torch.from_dlpack(torch.utils.dlpack.to_dlpack(host)).sum()  # access",
    "vmap": DOWN + "result = torch.vmap(torch.abs)(host).sum()  # access",
    "grad": DOWN + "result = torch.func.grad(lambda t: t @ t / 2)(host).sum()  # access",
    "script": SCRIPT + DOWN + "result = script.total(host)  # access",
    "long finished": DOWN + "__import__('time').sleep(0.1)\nresult = host.sum()  # access",
}  # fmt: skip
SAFE = {
    "device": DOWN + "torch.cuda.synchronize()\nhost.sum()",
    "size of the storage": DOWN + "host.untyped_storage().nbytes()",
    "hidden sync": DOWN + "x[0].item()\nhost.sum()",
    "event": DOWN + "event.record()\nevent.synchronize()\nhost.sum()",
    "polled": DOWN + "event.record()\nwhile not event.query(): pass\nhost.sum()",
    "chain": ON_SIDE + DOWN + "torch.cuda.current_stream().wait_stream(side)\nx[0].item()\nhost.sum()",
    "pageable download": DOWN + "torch.zeros(8).copy_(x, non_blocking=True)\nhost.sum()",
    "polled stream": DOWN + "while not torch.cuda.current_stream().query(): pass\nhost.sum()",
    "prefetch": ON_SIDE + UP + "torch.cuda.current_stream().wait_stream(side)\nup.sum()",
    "views": DOWN + "host[:2].view(2, 1).detach().unsqueeze_(0).float(), torch.zeros_like(host)",
    "its type": DOWN + "torch.zeros(1).double().type_as(host), host.new_zeros(2)",
    "back up": DOWN + "host.to('cuda', non_blocking=True), x.copy_(host, non_blocking=True)",
    "reading a source": UP + "pinned.sum(), pinned.numpy()",
    "other half": UP + "pinned[1] = 1\npinned[1].add_(1)",
    "pageable": "plain = torch.zeros(8)\nplain.to('cuda', non_blocking=True)\nplain.fill_(1)",
    "third stream": ON_SIDE + UP + "torch.cuda.current_stream().wait_stream(side)\nthird = torch.cuda.Stream()\n"
    + "third.wait_stream(torch.cuda.current_stream())\nwith torch.cuda.stream(third): up.sum()",
    "array after a wait": ARRAY + "for _ in range(2):\n    " + INTO + "    array.shape\n    x[0].item()\n    array.sum()",
    "array after a helper's wait": ARRAY + "def wait(): torch.cuda.synchronize()\n" + INTO + "wait()\narray.sum()",
    "array of another row": "array = pinned[1].numpy()\n" + INTO + "array.sum()",
    "array reads a source": ARRAY + UP + "array.sum()",
    "fresh arrays": "for i in range(3):\n    new = torch.ones(8).pin_memory()\n    array = new.numpy()\n"
    + "    array[:] = i\n    new.cuda(non_blocking=True)",
    "fresh buffers": "for i in range(9): torch.ones(8).pin_memory().fill_(i).cuda(non_blocking=True)",
}  # fmt: skip


@pytest.mark.parametrize("name", RACES)
def test_a_race_is_waited_out_and_its_hint_ends_it(program, name):
    racy = program(START + RACES[name])
    expected = 0 if "up =" in racy.source else 28
    assert float(racy.run()["result"]) == expected
    finding = racy.finding
    assert (finding.rule, finding.severity, finding.action) == ("async-race", "warning", "migrated")
    assert finding.site.line == racy.line("# copy")
    assert f"train.py:{racy.line('# access')} " in finding.message
    assert len(racy.warnings) == 1
    with devguard.strict():
        assert float(racy.with_hint(finding).run()["result"]) == expected


@pytest.mark.parametrize("name", SAFE)
def test_a_copy_that_was_waited_for_or_is_not_touched_is_no_race(program, name):
    correct = program(START + SAFE[name])
    with devguard.strict():
        correct.run()
    assert correct.findings == []


UNSEEN = {
    "array": ARRAY + INTO + "array.sum()",
    "array in the caller": ARRAY + "def fetch():\n    " + INTO + "fetch()\nlen(array.tolist())",
    "array on the next turn": ARRAY + "for i in range(2):\n    array[:] = i\n    " + UP,
    "new array": UP + "pinned.numpy()[:] = 1",
    "script": SCRIPT + UP + "script.total(pinned)",
}


@pytest.mark.parametrize("name", UNSEEN)
def test_strict_mode_does_not_pass_an_access_that_it_cannot_see(program, name):
    unseen = program(START + UNSEEN[name])
    reason = f"could not check.*copy at .*train.py:{unseen.line('# copy')} "
    with pytest.raises(devguard.DeviceError, match=reason), devguard.strict():
        unseen.run()
    with devguard.strict(), devguard.allow("async-race"):
        unseen.run()


def test_a_storages_finalizer_may_call_torch(program):
    run = program("""
        import faulthandler
        faulthandler.dump_traceback_later(60, exit=True)
        x, calls = torch.ones(4).cuda(), torch.zeros(1).cuda()
        class Tag:
            def __del__(self): [calls + 1 for _ in range(40)], calls.add_(1)
        for _ in range(300):
            torch.ones(4).pin_memory().cuda(non_blocking=True).untyped_storage().tag = Tag()
            kept = [x + 1 for _ in range(100)]
        print(x.sum().item(), calls.item() > 0)
        """).launch()
    assert run.stdout == "4.0 True\n", run.stderr


def test_strict_mode_raises_and_observe_mode_only_records(program):
    racy = program(START + RACES["operator"])
    with pytest.raises(devguard.DeviceError, match="async-race at"), devguard.strict():
        racy.run()
    devguard.configure(mode="observe")
    racy.run()
    assert [finding.action for finding in racy.findings] == ["raised", "observed"]
    assert (racy.warnings, racy.transfers("# access")) == ([], {})


LEAVES = {
    "parameter": ("nn.Parameter(torch.ones(2).to('cuda'))", """
        layer = nn.Linear(2, 2).cuda()
        layer.gate = w = nn.Parameter(torch.ones(2)).to('cuda')  # move
        (layer(w) * w).sum().backward()  # access
        """),
    "grad": (".cuda().detach().requires_grad_()", """
        w = torch.ones(2, requires_grad=True).cuda()  # move
        w.sum().backward()
        w.grad  # access
        """),
    "stale": ("w.data = w.data.to('cuda')", """
        w = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([w])
        w = w.to('cuda')  # move
        for _ in range(2):
            w.sum().backward()  # access
            optimizer.step()
        """),
}  # fmt: skip
LEGAL_MOVES = """
master = nn.Parameter(torch.ones(2))
optimizer = torch.optim.SGD([master])
for _ in range(3):
    copy = master.cuda()
    copy.sum().backward()
    optimizer.step()
torch.ones(2, requires_grad=True).cuda().sum().backward()
kept = nn.Parameter(torch.ones(2)).cuda()
kept.retain_grad()
kept.grad, kept.sum().backward()
asked = nn.Parameter(torch.ones(2)).cuda()
torch.autograd.grad(asked.sum(), [asked])
nn.Linear(2, 2).cuda()(torch.ones(2).cuda()).sum().backward()
"""


@pytest.mark.parametrize("name", LEAVES)
def test_a_moved_leaf_is_named_and_its_hint_makes_it_train(program, name):
    hint, source = LEAVES[name]
    broken = program(source)
    broken.run()
    finding = broken.finding
    assert (finding.rule, finding.action) == ("moved-leaf", "observed")
    assert finding.site.line == broken.line("# move")
    assert f"train.py:{broken.line('# access')} " in finding.message
    assert hint in finding.hint
    assert len(broken.warnings) == 1
    with pytest.raises(devguard.DeviceError, match="moved-leaf"), devguard.strict():
        broken.run()
    with devguard.strict():
        assert broken.with_hint(finding).run()["w"].grad.is_cuda


def test_strict_mode_looks_at_every_backward_pass(program):
    broken = program("""
        original = nn.Parameter(torch.ones(2))
        w = original.cuda()
        for _ in range(20): w.sum().backward()
        with torch.no_grad(): original += 1
        w.sum().backward()
        """)
    with pytest.raises(devguard.DeviceError, match="moved-leaf"), devguard.strict():
        broken.run()


def test_an_optimizers_refusal_gets_the_hint(program):
    broken = program("torch.optim.SGD([nn.Parameter(torch.ones(2)).cuda()])")
    with pytest.raises(ValueError, match="non-leaf") as raised:
        broken.run()
    assert "nn.Parameter(torch.ones(2).cuda())" in raised.value.__notes__[0]


def test_a_differentiable_move_on_purpose_is_left_alone(program):
    correct = program(LEGAL_MOVES)
    with devguard.strict():
        correct.run()
    assert correct.findings == []
