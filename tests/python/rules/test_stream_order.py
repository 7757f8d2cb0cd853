"""Random programs of streams, events, views, frees and waits, against a graph of what is ordered."""

import random

import torch

from support import read_report

SEEDS = 600
STREAMS, EVENTS, TENSORS, SIDE = 3, 2, 3, 4
SLICES = [":", "0", "3", "1:3", "::2", "1::2"]
KINDS = ["access"] * 8 + ["wait_stream"] * 7 + ["record", "wait_event"] * 2 + ["host", "renew"]


class Model:
    """Every piece of work is a node that holds all nodes before it. It has no clock and drops nothing."""

    def __init__(self):
        self.behind = [set() for _ in range(STREAMS)]
        self.events, self.host, self.accesses = {}, set(), []

    def access(self, stream, cells, writes, line):
        """Returns the lines that it races with."""
        before = self.behind[stream] | self.host
        racing = {
            other_line
            for other_line, other_cells, other_writes in self.accesses
            if other_line not in before and cells & other_cells and (writes or other_writes)
        }
        self.accesses.append((line, cells, writes))
        self.behind[stream].add(line)
        return racing


def cells_of(name, key):
    grid = torch.arange(SIDE * SIDE).view(SIDE, SIDE)
    return {(name, cell) for cell in eval(f"grid[{key}]", {"grid": grid}).flatten().tolist()}


def generate(seed, first_line):
    """The program's lines up to its first race, and that race: the later line and the earlier ones."""
    chance, model = random.Random(seed), Model()
    lines = [
        f"s = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in range({STREAMS - 1}))]",
        f"e = [torch.cuda.Event() for _ in range({EVENTS})]",
        # Nothing else is ever freed, so a renewed tensor gets the block of the old one.
        f"kept.append(t := [torch.zeros({SIDE}, {SIDE}, device='cuda') for _ in range({TENSORS + 1})])",
        "torch.cuda.synchronize()",
    ]
    for _ in range(chance.randrange(4, 40)):
        a, b, event = chance.randrange(STREAMS), chance.randrange(STREAMS), chance.randrange(EVENTS)
        tensor, line, racing = chance.randrange(TENSORS), first_line + len(lines), set()
        match chance.choice(KINDS):
            case "access":
                key, writes = (
                    f"{chance.choice(SLICES)}, {chance.choice(SLICES)}",
                    chance.random() < 0.25,
                )
                view = f"t[{tensor}][{key}]"
                call = f"{view}.add_(1)" if writes else f"torch.sum({view}, (), out=sums[{a}])"
                lines.append(f"with torch.cuda.stream(s[{a}]): {call}")
                racing = model.access(a, cells_of(tensor, key), writes, line)
            case "renew":
                lines.append(
                    f"t[{tensor}] = None; t[{tensor}] = torch.ones({SIDE}, {SIDE}, device='cuda')"
                )
                racing = model.access(0, cells_of(tensor, ":"), True, line)
            case "wait_stream":
                lines.append(f"s[{a}].wait_stream(s[{b}])")
                model.behind[a] |= model.behind[b]
            case "record":
                lines.append(f"e[{event}].record(s[{a}])")
                model.events[event] = set(model.behind[a])
            case "wait_event":
                lines.append(f"s[{a}].wait_event(e[{event}])")
                model.behind[a] |= model.events.get(event, set())
            case "host":
                text, known = chance.choice([
                    (f"s[{a}].synchronize()", model.behind[a]),
                    (f"while not s[{a}].query(): pass", model.behind[a]),
                    (f"e[{event}].synchronize()", model.events.get(event, set())),
                    ("torch.cuda.synchronize()", set().union(*model.behind)),
                ])  # fmt: skip
                lines.append(text)
                model.host |= known
        if racing:
            return lines, (line, racing)
    return lines, None


def test_it_finds_just_the_races_of_random_programs(program):
    lines = ["import torch", f"kept, sums = [], torch.zeros({STREAMS}, device='cuda').unbind()"]
    expected = {}
    for seed in range(SEEDS):
        more, race = generate(seed, len(lines) + 1)
        lines += [*more, "torch.cuda.synchronize()"]
        expected |= [race] if race else []
    script = program("\n".join(lines), prelude="")
    run = script.launch(DEVGUARD_MODE="observe", DEVGUARD_REPORT="report.json")
    assert run.returncode == 0, run.stderr
    findings = read_report(script.path.with_name("report.json"))["findings"]
    found = {f["site"]["line"]: f["other_site"]["line"] for f in findings}
    assert found.keys() == expected.keys()
    assert all(earlier in expected[later] for later, earlier in found.items())
    assert SEEDS / 4 < len(found) < SEEDS * 3 / 4
