import gc
import weakref

import pytest
import torch

import devguard


def test_origin_and_moves(program):
    written = program("""
        made = torch.ones(2)  # made
        moved = made.to("cuda")  # moved
        view = moved.detach()[0]
        computed = moved * 2  # computed
        back = moved.cpu()  # back
        largest, _ = computed.max(0)  # largest
        """)
    names = written.run()
    for name in ("made", "moved", "computed", "back", "largest"):
        origin = devguard.where(names[name]).origin
        assert (origin.file, origin.line) == (str(written.path), written.line(f"# {name}"))
    assert devguard.where(names["view"]) == devguard.where(names["moved"])
    assert devguard.where(names["moved"]).device == torch.device("cuda:0")
    assert devguard.where(names["made"]).moves == []
    assert [(m.line, m.source, m.target) for m in devguard.where(names["back"]).moves] == [
        (written.line("# moved"), "cpu", "cuda:0"),
        (written.line("# back"), "cuda:0", "cpu"),
    ]


def test_results_that_share_their_memory_with_autograd(program):
    written = program("""
        weight = torch.ones(2, 2, device="cuda", requires_grad=True)
        viewed = nn.functional.linear(torch.ones(3, 1, 2, device="cuda"), weight, weight[0])
        saved = viewed.relu()  # saved
        saved.sum().backward()
        older = weight.grad.requires_grad_().view(-1)[1:]
        """)
    names = written.run()
    assert devguard.where(names["viewed"]).origin.line == written.line("viewed =")
    assert devguard.where(names["saved"]).origin.line == written.line("# saved")
    assert devguard.where(names["older"]).origin is None


def test_origins_last_through_many_later_results(program):
    written = program("""
        kept = []
        for _ in range(1500):
            kept.append(torch.ones(2).cuda())  # moved
            kept.append((kept[-1] + 1) * 2)  # computed
        """)
    places = [devguard.where(tensor) for tensor in written.run()["kept"]]
    moved, computed = written.line("# moved"), written.line("# computed")
    assert [place.origin.line for place in places] == [moved, computed] * 1500
    assert [[move.line for move in place.moves] for place in places] == [[moved], []] * 1500


def test_each_upload_of_a_loop_has_its_move(program):
    written = program("""
        batches = [torch.randn(2) for _ in range(3)]
        uploads = [batch.to("cuda") for batch in batches]
        """)
    names = written.run()
    for batch, upload in zip(names["batches"], names["uploads"], strict=True):
        assert devguard.where(batch).moves == []
        [move] = devguard.where(upload).moves
        assert (move.line, move.source, move.target) == (written.line("uploads ="), "cpu", "cuda:0")


@pytest.mark.parametrize("factory", ["ones", "randn"])
def test_a_move_that_was_thrown_away(program, factory):
    written = program(f"x = torch.{factory}(2)\nfor _ in range(50): x.to('cuda')")
    location = devguard.where(written.run()["x"])
    assert (location.device.type, location.origin.line) == ("cpu", 2)
    assert {(move.line, move.discarded) for move in location.moves} == {(3, True)}
    assert "thrown away" in str(location)


def test_a_parameter_comes_from_the_line_that_moved_its_module(program):
    model = program("model = nn.Linear(2, 2)\nmodel.cuda()").run()["model"]
    assert devguard.where(model.weight).origin.line == 3


def test_a_tensor_that_no_line_made_has_no_origin():
    x = torch.ones(2, requires_grad=True)
    for _ in range(100):
        x.grad = None
        (x * x).sum().backward()
        assert devguard.where(x.grad[:]).origin is None


def test_nothing_is_kept_alive(program):
    broken = program("""
        import weakref
        def step():
            model, stray, bystander = nn.Linear(2, 2), torch.ones(2), torch.ones(2)
            result = model(torch.ones(2).cuda()) + stray
            result.detach().numpy()
            gone = weakref.ref(bystander)
            del bystander
            return gone(), [weakref.ref(t) for t in (model, stray, result)]
        bystander, references = step()
        """)
    gc.disable()
    try:
        names = broken.run()
        assert len(broken.findings) == 2
        assert names["bystander"] is None
        assert [reference() for reference in names["references"]] == [None] * 3
    finally:
        gc.enable()


def test_memory_is_freed_with_its_tensor():
    array = torch.ones(4).numpy().copy()
    owner = weakref.ref(array)
    tensor = torch.from_numpy(array)
    assert devguard.where(tensor).origin is not None
    del array, tensor
    assert owner() is None


def test_only_tensors_are_taken():
    with pytest.raises(TypeError, match="not list"):
        devguard.where([1])
