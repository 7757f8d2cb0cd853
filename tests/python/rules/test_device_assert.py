"""A value that a kernel would assert on is named, before the launch where that is possible."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import assert_sweep
import devguard
from support import ROOT, notes, read_report

START = """
x = torch.zeros(4, 3).cuda()
def up(*values, **options):
    return torch.tensor(values, **options).cuda()
"""
# A call with `i` in it, the accepted values at both ends, the refused ones, and what is said.
CALLS = {
    "embedding": ("nn.Embedding(4, 2).cuda()(i)", (0, 3), (-1, 4), "i[1] is 4, but the embedding has 4 rows (0 to 3)"),
    "bag": ("nn.EmbeddingBag(4, 2).cuda()(i[None])", (0, 3), (-1, 4), "i[1] is 4, but the embedding has 4 rows"),
    "renorm": ("F.embedding(i, x, max_norm=1.0)", (0, 3), (-5, 4), "i[1] is 4"),
    "cross entropy": ("F.cross_entropy(x[:2], i)", (0, 2), (-1, 3), "i[1] is 3, but x[:2] has 3 classes (0 to 2)"),
    "ignored": ("nn.NLLLoss(ignore_index=7)(x[:2], target=i)", (0, 7), (-100, 3), "i[1] is 3"),
    "margin": ("F.multi_margin_loss(x[:2], i)", (0, 2), (-1, 3), "i[1] is 3"),
    "one_hot": ("F.one_hot(i, num_classes=5)", (0, 4), (-1, 5), "i[1] is 5, but one_hot was told of 5 classes"),
    "gather": ("x.gather(-1, i[None])", (0, 2), (-1, 3), "i[None][0, 1] is 3, but x has size 3 in dimension 1"),
    "expanded": ("torch.gather(x, 0, i[:, None].expand(2, 3))", (0, 3), (-1, 4), "[1, 0] is 4, but x has size 4"),
    "scatter": ("x.scatter_(dim=1, index=i[None], value=1)", (0, 2), (-1, 3), "is 3, but x has size 3"),
    "scatter_add": ("x.scatter_add(1, i[None], x)", (0, 2), (-1, 3), "is 3"),
    "index_select": ("x.index_select(0, i)", (0, 3), (-1, 4), "i[1] is 4, but x has size 4 in dimension 0"),
    "index_add": ("x.index_add_(0, i, x[:2].clone())", (0, 3), (-1, 4), "i[1] is 4"),
    "index_fill": ("x.index_fill(0, i, 1)", (-4, 3), (-5, 4), "(-4 to 3)"),
    "take": ("x.take(i)", (-12, 11), (-13, 12), "x has 12 elements"),
    "subscript": ("x[i]", (-4, 3), (-5, 4), "i[1] is 4, but x has size 4 in dimension 0 (-4 to 3)"),
    "ellipsis": ("x[None, ..., i]", (-3, 2), (-4, 3), "i[1] is 3, but x has size 3 in dimension 1"),
    "assignment": ("x[1:, i] = 1", (-3, 2), (-4, 3), "i[1] is 3"),
    "index_put": ("x.index_put((i,), x[:2], accumulate=True)", (-4, 3), (-5, 4), "i[1] is 4"),
    "range": ("x[range(2), i]", (-3, 2), (-4, 3), "i[1] is 3, but x has size 3 in dimension 1"),
    "list": ("x[[0, VALUE]]", (-4, 3), (-5, 4), "([0, 4])[1] is 4"),
    "numpy": ("x[0, np.array([0, 9, VALUE])[::2]]", (-3, 2), (-4, 3), "[1] is 3"),
    "cpu index": ("x[i.cpu()]", (-4, 3), (-5, 4), "i.cpu()[1] is 4"),
    "target": ("F.binary_cross_entropy(x[0, :2], up(0., VALUE))", (0, 1), (-1, 255), "[1] is 255, but binary_cross_entropy takes only"),
    "half": ("torch.bernoulli(up(0., VALUE, dtype=torch.half))", (0, 1), (-1e-7, 1.5), "[1] is 1.5"),
    "weights": ("up(1., VALUE).multinomial(1)", (0, 1e30), (-1, "torch.nan"), "[1] is NaN"),
}  # fmt: skip


def _call(program, name, value):
    code = CALLS[name][0].replace("VALUE", str(value))
    index = value if isinstance(value, int) and abs(value) < 1000 else 0
    return program(f"{START}i = up(0, {index})  # upload\n{code}  # call\ntorch.cuda.synchronize()")


@pytest.mark.parametrize("name", CALLS)
def test_the_last_good_value_passes_and_the_first_bad_one_is_named(program, name):
    _, accepted, refused, words = CALLS[name]
    for value in accepted:
        _call(program, name, value).run()
    for value in refused:
        bad = _call(program, name, value)
        with pytest.raises(devguard.DeviceError) as raised:
            bad.run()
    assert f"train.py:{bad.line('# call')} in" in str(raised.value)
    assert words in str(raised.value)
    assert torch.ones(2).cuda().sum().item() == 2


@pytest.mark.parametrize(
    "code",
    [
        "x[:0, up(9)]",
        "x[up(9), up(dtype=torch.long)]",
        "x[:, :0].index_select(1, up(dtype=torch.long))",
        "i = up(0, 9); i.data.clamp_(max=2); x[i]",
        "i = up(0, 9); i[1] = 1; x[i]",
        "i = up(0, 9); x[i[:1]]",
        "i = up([0, 9], [1, 9]); x[i[:, 0]]",
        "x[up(1, 0, 0, 1).bool()]",
        "x[[True, False, True, True]]",
        "F.cross_entropy(x[:2], up(0, -100))",
        "F.cross_entropy(x, x + 5)",
        "x.fill_(5).bernoulli(0.5)",
        "torch.vmap(lambda row, i: row[i])(x, up([2], [2], [2], [2]))",
        "class Clamping(torch.overrides.TorchFunctionMode):\n"
        "    def __torch_function__(self, function, types, args=(), kwargs=None):\n"
        "        return function(*args[:2], args[2].clamp(max=3))\n"
        "i = up(9)\n"
        "with Clamping(): x.index_select(0, i)",
    ],
)
def test_a_program_that_works_is_left_alone(program, code):
    fine = program(f"{START}{code}\ntorch.cuda.synchronize()")
    fine.run()
    assert fine.findings == []


def test_a_call_that_torch_refuses_for_its_shapes_keeps_its_own_error():
    with pytest.raises(ValueError, match="batch_size"):
        F.cross_entropy(torch.zeros(3, 2).cuda(), torch.tensor([9, 9]).cuda())


@pytest.mark.parametrize(
    "upload",
    [
        "torch.tensor(rows, device='cuda')",
        "torch.as_tensor(np.array(rows), device='cuda')",
        "torch.tensor(rows).pin_memory().to('cuda', non_blocking=True)",
        "torch.tensor(rows, dtype=torch.uint8).cuda().long()",
        "torch.tensor(rows).float().cuda().to(torch.long)",
        "torch.empty(2, dtype=torch.long, device='cuda').copy_(torch.tensor(rows))",
    ],
)
def test_each_way_up_is_checked_on_a_late_step_too(program, upload):
    late = program(f"""{START}
for rows in [[0, 1]] * 20 + [[0, 200]]:
    i = {upload}  # upload
    x[i]
""")
    with pytest.raises(
        devguard.DeviceError, match=rf"is 200.* uploaded at \S*:{late.line('# upload')}\."
    ):
        late.run()


def test_one_bad_batch_of_a_large_data_set_is_caught_and_the_hint_cures_it(program):
    void = program("""
        masks = torch.zeros(40, 2, 16, 16, dtype=torch.long)
        masks[30, 1, 0, 3] = 255
        for step, mask in enumerate(masks.cuda()):
            logits = torch.zeros(2, 4, 16, 16, device="cuda")
            loss = F.cross_entropy(logits, mask)
        """)
    with contextlib.suppress(Exception):  # One that is expected would be no finding.
        void.run()
    assert void.finding.message.startswith(
        "mask[1, 0, 3] is 255, but logits has 4 classes (0 to 3)."
    )
    assert void.finding.hint == "loss = F.cross_entropy(logits, mask, ignore_index=255)"
    assert void.with_edits([void.finding]).run()["step"] == 39


@pytest.mark.parametrize(
    ("call", "cure"),
    [
        ("F.cross_entropy(x[:2], up(-100, 255))", "replace it by -100"),
        ("F.cross_entropy(x[:2, :2], up(0, 255))", "map the labels to 0 and 1"),
        ("F.binary_cross_entropy(up(1.000001), up(1.))", "clamp it"),
    ],
)
def test_an_edit_that_would_not_cure_it_is_not_offered(program, call, cure):
    with pytest.raises(devguard.DeviceError, match=cure) as raised, devguard.strict():
        program(START + call).run()
    assert "Fix" not in str(raised.value)


def test_inside_a_library_it_names_the_users_tensor_and_the_cure(program):
    pytest.importorskip("transformers")
    source = """
        from transformers import GPT2Config, GPT2Model
        model = GPT2Model(GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)).cuda()
        batch = dict(input_ids=torch.tensor([{ids}]).cuda())
        with devguard.strict():
            model(**batch)
        """
    with pytest.raises(
        devguard.DeviceError,
        match=r"(?s)is 8, but the embedding has 8 rows.*resize_token_embeddings",
    ):
        program(source.format(ids=[1, 8])).run()
    with pytest.raises(devguard.DeviceError, match="the sequence is longer"):
        program(source.format(ids=[1] * 5), "long.py").run()


def test_a_library_that_builds_its_own_index_names_the_argument_behind_it(program):
    pytest.importorskip("torch_geometric")
    with pytest.raises(devguard.DeviceError, match=r"907.*arguments, graph\.edge_index holds"):
        program("""
            from torch_geometric.data import Data
            from torch_geometric.nn import GCNConv
            graph = Data(x=torch.ones(3, 2), edge_index=torch.tensor([[0, 1], [907, 2]])).cuda()
            GCNConv(2, 2).cuda()(graph.x, graph.edge_index)
            """).run()


def test_it_names_the_keyword_that_has_passed_the_values(program):
    pytest.importorskip("transformers")
    words = r"(?s)parts\[0, 1\] is 1.*passed as token_type_ids=.*type_vocab_size"
    with pytest.raises(devguard.DeviceError, match=words):
        program("""
            from transformers import BertConfig, BertModel
            sizes = dict(hidden_size=4, num_hidden_layers=1, num_attention_heads=1, vocab_size=4)
            model = BertModel(BertConfig(**sizes, type_vocab_size=1)).cuda()
            ids, parts = torch.tensor([[1, 1]]).cuda(), torch.tensor([[0, 1]]).cuda()
            model(ids, token_type_ids=parts)
            """).run()


def test_strict_mode_checks_values_from_the_gpu_at_no_cost_to_a_budget():
    x, i = torch.zeros(3).cuda(), torch.arange(3, device="cuda")
    with devguard.strict(), devguard.budget(syncs=0, copies=0):
        x[i]
        with pytest.raises(devguard.DeviceError, match=r"\(i \+ 1\)\[2\] is 3"):
            x[i + 1]


@pytest.mark.simulated
def test_a_host_index_that_is_still_being_downloaded_is_not_judged():
    x, index = torch.zeros(3).cuda(), torch.tensor([7]).cuda().to("cpu", non_blocking=True)
    with devguard.allow("async-race"), pytest.raises(IndexError):
        x[index]
    torch.cuda.synchronize()
    with pytest.raises(devguard.DeviceError):
        x[index]


def test_an_error_that_the_program_handles_is_no_finding(program):
    handled = program(f"{START}try:\n    x[up(9)]\nexcept RuntimeError:\n    caught = True")
    assert handled.run()["caught"]
    assert handled.findings == []


def test_observe_mode_leaves_the_error_to_torch(program):
    watched = program(f"{START}i = up(0, 9)\nx[i].sum().item()")
    run = watched.launch(DEVGUARD_MODE="observe", DEVGUARD_REPORT="report.json")
    assert "DeviceError" not in run.stderr
    assert "i[1] is 9" in run.stderr
    (finding,) = read_report(watched.path.with_name("report.json"))["findings"]
    assert (finding["rule"], finding["action"]) == ("device-assert", "observed")


@pytest.mark.simulated
def test_a_silenced_rule_raises_nothing_of_its_own():
    with devguard.allow("device-assert"), pytest.raises(IndexError) as raised:
        torch.zeros(2).cuda()[torch.tensor([5]).cuda()]
    assert notes(raised.value) == ""


LATER = {
    "item": "y.sum().item()",
    "caught": "try: torch.cuda.synchronize()\nexcept RuntimeError as error: print(*error.__notes__, file=sys.stderr)",
    "library": "time.sleep(1); torch.ones(9, 9, device='cuda') @ torch.ones(9, 9, device='cuda')",
    "never": "time.sleep(1)",
}


@pytest.mark.parametrize("later", LATER)
@pytest.mark.parametrize("stream", ["current_stream", "Stream"])
def test_a_value_from_the_gpu_is_named_wherever_the_error_surfaces(program, later, stream):
    made = program(f"""import sys, time{START}
with torch.cuda.stream(torch.cuda.{stream}()):
    i = torch.arange(300_000, device="cuda") // 70_000  # made
    y = x[i]  # call
    {LATER[later].replace(chr(10), chr(10) + "    ")}
""")
    run = made.launch(DEVGUARD_REPORT="report.json")
    (finding,) = read_report(made.path.with_name("report.json"))["findings"]
    assert finding["site"]["line"] == made.line("# call")
    assert finding["origin"]["line"] == made.line("# made")
    assert finding["message"].startswith("i[280000] is 4, but x has size 4")
    assert later == "never" or "i[280000] is 4" in run.stderr


@pytest.mark.gpu
def test_a_capture_gets_no_check_kernel_and_its_replay_is_a_candidate(program):
    graphed = program(
        f"""{START}
i = up(0, 1)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph), devguard.strict():
    y = x[i + 0]
graph.replay()
early = y.sum().item()
i.fill_(9)
graph.replay()  # fault
print(y.sum().item())
""".replace("i = up", "import devguard\ni = up")
    )
    run = graphed.launch()
    assert f"train.py:{graphed.line('# fault')} (replays a CUDA graph)" in run.stderr
    assert "early =" not in run.stderr


@pytest.mark.gpu
def test_an_illegal_access_lists_the_line_that_handed_out_a_pointer(program):
    pytest.importorskip("cupy")
    wild = program(f"""import cupy{START}
kernel = cupy.RawKernel('extern "C" __global__ void wild(float* p) {{ p[1LL << 40] = 1; }}', "wild")
kernel((1,), (1,), (np.uint64(x.data_ptr()),))  # fault
print(x.sum().item())
""")
    run = wild.launch()
    assert "touched memory that it may not" in run.stderr
    assert f"train.py:{wild.line('# fault')} (hands a GPU pointer to other code)" in run.stderr


@pytest.mark.gpu
def test_compiled_code_is_a_candidate(program):
    compiled = program(f"""{START}
pick = torch.compile(lambda x, i: x[i * 2] + 1)
pick(x, up(0, 1)).sum().item()
y = pick(x, up(0, 9))  # fault
print(y.sum().item())
""")
    assert f"train.py:{compiled.line('# fault')} (runs compiled code)" in compiled.launch().stderr


@pytest.mark.gpu
@pytest.mark.alone
def test_correct_labels_never_make_the_host_wait():
    scores = torch.zeros(2, 3).cuda()
    labels = torch.tensor([1, -100]).pin_memory()

    def step():
        F.cross_entropy(scores, labels.cuda(non_blocking=True))
        F.cross_entropy(scores, scores.argmax(1))

    step()
    torch.cuda._sleep(2_000_000_000)
    step()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("mode", ["migrate", "strict"])
def test_a_check_gives_up_on_a_stream_that_is_held_at_a_gate(program, mode):
    gated = program("""
        import ctypes, faulthandler
        wait = ctypes.CDLL("libcuda.so.1").cuStreamWaitValue32_v2
        wait.argtypes = [ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint32, ctypes.c_uint]
        table, stream = torch.ones(100, 8, device="cuda"), torch.cuda.Stream()
        tokens, gate = torch.randint(100, (8192,)).pin_memory(), torch.zeros(1).int().pin_memory()
        opened = ctypes.c_int32.from_address(gate.data_ptr())
        def step():
            for _ in range(20): result = F.embedding(tokens.to("cuda", non_blocking=True), table)
            return result
        def warm_up(): return F.embedding(tokens.cuda(), table)
        torch.cuda.synchronize()
        faulthandler.dump_traceback_later(60, exit=True)
        with torch.cuda.stream(stream):
            kept = [warm_up() for _ in range(3)]
            del kept
            for turn in range(1, 100):
                stream.synchronize()
                assert wait(stream.cuda_stream, gate.data_ptr(), turn, 0) == 0
                result = step()
                opened.value = turn
            print(result.sum().item())
        """)
    run = gated.launch(DEVGUARD_MODE=mode)
    assert (run.returncode, run.stdout) == (0, "65536.0\n"), run.stderr


@pytest.mark.gpu
def test_values_are_read_in_the_order_of_a_green_context(program):
    pytest.importorskip("torch.cuda.green_contexts")
    green = program("""
        import devguard
        from torch.cuda.green_contexts import GreenContext
        table, good = torch.ones(10, device="cuda"), torch.arange(64, device="cuda") % 10
        index = good.clone()
        table[good]
        context = GreenContext.create(num_sms=16, device_id=0)
        context.set_context()
        with devguard.strict():
            for _ in range(3):
                index.fill_(99)
                torch.cuda.synchronize()
                torch.cuda._sleep(200_000_000)
                print(table[index.copy_(good)].sum().item())
            try: table[index.fill_(99)]
            except devguard.DeviceError as error: print("is 99" in str(error))
        context.pop_context()
        """)
    run = green.launch()
    assert run.stdout == "64.0\n" * 3 + "True\n", run.stderr


@pytest.mark.gpu
def test_deterministic_algorithms_accept_a_negative_index():
    x, i = torch.zeros(3).cuda(), torch.tensor([-1]).cuda()
    torch.use_deterministic_algorithms(True)
    try:
        assert x.index_add(0, i, x[:1] + 1).tolist() == [0, 0, 1]
    finally:
        torch.use_deterministic_algorithms(False)


RECORDED = read_report(ROOT / "tests/python/data/asserts.json")


def operators_with(*verdicts):
    return {
        name.split()[0] for name, verdict in RECORDED["verdicts"].items() if verdict in verdicts
    }


def test_each_operator_that_asserts_unexplained_is_listed_in_the_docs():
    listed = (ROOT / "docs/device-asserts.md").read_text().partition("## Not covered")[2]
    names = {
        name.removesuffix(".offsets").split(".")[-1]
        for name in operators_with("asserts", "crashes", "dies")
    }
    assert names and all(f"`{name}`" in listed for name in names)


@pytest.mark.simulated
@pytest.mark.skipif(
    torch.__version__ != RECORDED["torch"], reason="other releases have other samples"
)
def test_it_stops_just_the_calls_on_which_a_real_gpu_has_asserted():
    pytest.importorskip("expecttest")
    stopped, cases = {}, assert_sweep.cases()
    for name, verdict in RECORDED["verdicts"].items():
        if name.split()[0] in operators_with("named") and verdict in ("named", "accepted"):
            try:
                assert_sweep.invoke(*cases[name])
                stopped[name] = "accepted"
            except devguard.DeviceError:
                stopped[name] = "named"
    assert len(stopped) > 100
    assert stopped.items() <= RECORDED["verdicts"].items()


# Each makes indices of which the highest is 4, from a table of 3 rows and 5 columns.
MADE = [
    "wide.argmax(1)",
    "torch.argmin(-wide, dim=-1)",
    "wide[:1].argmax()[None]",
    "wide.t().argsort(0)",
    "wide.argsort()",
    "wide.max(1).indices",
    "torch.min(-wide.t(), dim=0)[1]",
    "wide.sort().indices",
    "wide.topk(1).indices",
    "wide.t().topk(1, 0).indices",
    "torch.where(wide > 0)[1]",
    "wide.t().nonzero(as_tuple=True)[0]",
    "wide.nonzero()",
    "torch.arange(5, device='cuda')",
    "torch.arange(1, end=5, device='cuda')",
    "torch.arange(4, 1, -1, device='cuda')",
    "torch.randint(5, (200,), device='cuda')",
    "torch.randint(0, high=5, size=(200,), device='cuda')",
    "torch.randint(2, np.int64(5), (200,), device='cuda')",
    "torch.randperm(n=5, device='cuda')",
    "wide.argmin(1).add_(4)",
]


@pytest.mark.parametrize("made", MADE)
def test_an_index_whose_maker_gives_its_range_is_still_named_outside_it(program, made):
    code = f"wide = torch.arange(15.).view(3, 5).cuda()\ni = {made}\ntorch.ones({{}}).cuda()[i]"
    with devguard.strict():
        program(code.format(5)).run()
        with pytest.raises(devguard.DeviceError, match=r"is 4, but .* has size 4"):
            program(code.format(4)).run()


@pytest.mark.parametrize("count", [2047, 2049, 600_000])
def test_the_first_and_the_last_place_of_a_long_index_are_checked(program, count):
    for place in (0, count - 1):
        code = f"i = torch.zeros({count}, dtype=torch.long, device='cuda')\ni[{place}] = 4\nx[i]"
        with devguard.strict(), pytest.raises(devguard.DeviceError, match=rf"i\[{place}\] is 4"):
            program(START + code).run()
