"""Chooses the fewest edits that cure all strays with the fewest bytes copied.

Each step of the history runs on the CPU or on the GPU, and a tensor can only change sides at a
gate. The cheapest choice is a minimum cut. See docs/architecture.md.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field

from _devguard import _native
from _devguard.causes.gates import Gate, Line, Maker, Route, Runs

# All prices are in bytes.
COPY_PRICE = 64  # Of two ways to copy the same bytes, the one with fewer copies wins.
EDIT_PRICE = 32 * 1024
# A further edit has to save this share of all that the run copies.
EDIT_SHARE = 0.05
# A larger tensor is probably a data set, which may not fit on the GPU.
MAX_MOVED_BYTES = 256 << 20
ASSIGNMENT_PRICE = 512
# In tenths of an edit: for a move inside a layer, and for one after that has worked on its input.
IN_LAYER, AMID_LAYER = 12, 60
REPEATED = 4  # For a move in each step where one would do. A short run's bytes understate that.
_UNCURED, _NEVER = 1 << 48, 1 << 60


@dataclass
class Link:
    route: Route
    count: int
    bytes: int
    is_free: bool = False  # torch takes it from the CPU, wherever the step runs.
    is_written: bool = False


@dataclass(kw_only=True)
class Vertex(Maker):
    line: Line
    count: int
    bytes: int
    links: list[Link]
    is_fault: bool
    shares_array: bool
    gradient_bytes: int
    is_assignment: bool  # To elements. On a GPU, each one is a copy or a kernel.


@dataclass
class Choice:
    gate: Gate
    faults: list[Line] = field(default_factory=list)  # Those that its tensor leads to.
    group: Hashable = None  # The same for gates that only work together.


class _Cut:
    def __init__(
        self, banned: Collection[object], amid_layers: set[int], from_tables: set[int]
    ) -> None:
        self.banned, self.amid_layers, self.from_tables = banned, amid_layers, from_tables
        # By the maker, so that a layer does not become the place for several callers' data.
        self.surcharges: dict[Hashable, dict[int, int]] = defaultdict(dict)
        self.numbers: dict[Hashable, int] = {"cpu": 0, "gpu": 1}
        self.arcs: list[tuple[int, int, int]] = []
        self.gates: dict[Hashable, Gate] = {}
        self.traffic: dict[Hashable, dict[object, int]] = defaultdict(dict)
        self.index_downloads: dict[int, Gate] = {}
        self._by_user: Counter[Hashable] = Counter()
        self.later: dict[Hashable, list[Hashable]] = defaultdict(list)

    def arc(self, on_cpu: Hashable, on_gpu: Hashable, price: int) -> None:
        ends = (self.numbers.setdefault(end, len(self.numbers)) for end in (on_cpu, on_gpu))
        self.arcs.append((next(ends), next(ends), price))

    def join(self, first: Hashable, second: Hashable, up: int = _NEVER, down: int = _NEVER) -> None:
        self.arc(first, second, up)
        self.arc(second, first, down)
        self.later[first].append(second)

    def through(
        self,
        start: Hashable,
        gates: list[Gate],
        maker: Vertex | None,
        link: Link | None = None,
        user: int = 0,
        once: int = 1,
    ) -> Hashable:
        """Leads a tensor through gates, and returns where it comes out."""
        made, used = (each.count if each else 1 for each in (maker or link, link or maker))
        counts = {Runs.NEVER: 0, Runs.ONCE: once, Runs.WHEN_MADE: made, Runs.WHEN_USED: used}
        best = {gate.key: gate for gate in sorted(gates, key=lambda gate: -gate.blemish)}
        for gate in (gate for gate in gates if best[gate.key] is gate):
            key, size = gate.key, gate.size or (link.bytes if link else maker.bytes if maker else 0)
            if key in self.banned or (size > MAX_MOVED_BYTES and gate.runs is not Runs.WHEN_USED):
                continue
            if key not in self.gates or gate.blemish < self.gates[key].blemish:
                self.gates[key] = gate
            # Several uses of one tensor share its copy.
            price = (
                counts.get(gate.runs, min(made, used))
                * (size + COPY_PRICE)
                * (1 + gate.has_gradient)
            )
            if gate.is_in_layer and not (maker and maker.is_in_layer and not maker.links):
                surcharge = AMID_LAYER if id(maker) in self.amid_layers else IN_LAYER
                self.surcharges[key][id(maker)] = surcharge
            elif maker and self._repeats(gate, maker, link, size):
                self.surcharges[key][id(maker)] = REPEATED
            if gate.runs is Runs.WHEN_USED:
                price = self._by_user[key, id(maker), user] = (
                    price + self._by_user[key, id(maker), user]
                )
            self.traffic[key][id(maker)] = max(price, self.traffic[key].get(id(maker), 0))
            self.arc(start, ("before", key), _NEVER)
            self.arc(("after", key), start, _NEVER)
            self.later[start].append(("after", key))
            start = "after", key
        return start

    def _repeats(self, gate: Gate, maker: Vertex, link: Link | None, size: int) -> bool:
        """Whether it would copy in each step what could be on the GPU from the start."""
        if link and gate.runs is Runs.WHEN_USED:
            is_again = maker.count == 1 and link.count * size > 2 * maker.bytes
            if is_again or link.route.is_table:
                return True
        return id(maker) in self.from_tables and gate.runs is not Runs.ONCE

    def solve(self, edit_price: int) -> tuple[list[Hashable], set[Hashable]]:
        """The keys of the gates on the cut, and all that is on the GPU."""
        arcs = list(self.arcs)
        for key, gate in self.gates.items():
            tenths = max(10 + gate.blemish + sum(self.surcharges[key].values()), 1)
            price = sum(self.traffic[key].values()) + edit_price * tenths // 10
            arcs.append((self.numbers["before", key], self.numbers["after", key], price))
        on_cpu = _native.minimum_cut(len(self.numbers), arcs)
        on_gpu = {name for name, number in self.numbers.items() if not on_cpu[number]}
        return [
            k for k in self.gates if ("after", k) in on_gpu and ("before", k) not in on_gpu
        ], on_gpu


@dataclass
class Network:
    vertices: dict[int, Vertex]

    def all_gates(self) -> Iterator[Gate]:
        for vertex in self.vertices.values():
            yield from [*vertex.gates, *filter(None, [vertex.download, vertex.index_download])]
            yield from (gate for link in vertex.links for gate in link.route.gates)

    def _after(self, starts: Callable[[Route], bool], passes: Callable[[Vertex], bool]) -> set[int]:
        """The ids of the vertices that work on what such a route brings, directly or not."""
        found: set[int] = set()
        for _, vertex in sorted(self.vertices.items()):
            routes = (link.route for link in vertex.links if not link.is_free)
            if passes(vertex) and any(
                starts(r) or id(self.vertices.get(r.step)) in found for r in routes
            ):
                found.add(id(vertex))
        return found

    def _fills(self, vertex: Vertex) -> int:
        """How many tensors it has written to. Each is moved once, when it is full."""
        targets = (self.vertices.get(link.route.step) for link in vertex.links if link.is_written)
        return min((target.count for target in targets if target), default=1)

    def _build(self, banned: Collection[object], edit_price: int, is_whole: bool) -> _Cut:
        amid_layers = self._after(lambda route: route.enters_layer, lambda v: v.is_in_layer)
        from_tables = self._after(
            lambda r: r.is_table, lambda v: v.count > 1 and not v.stays_on_cpu
        )
        cut, vertices = _Cut(banned, amid_layers, from_tables), self.vertices
        has_run = {vertex.line for vertex in vertices.values()}
        outs = {id: cut.through(id, v.gates, v, once=self._fills(v)) for id, v in vertices.items()}
        for id, vertex in vertices.items():
            # Only a whole run shows whether the result is wanted on the CPU.
            if is_whole and (other := vertex.index_download) and other.key not in banned:
                cut.index_downloads[id] = other
                copies = vertex.count * (other.size + COPY_PRICE)
                cut.arc(id, "gpu", copies + edit_price * (10 + other.blemish) // 10)
            elif vertex.is_fault:
                cut.arc(id, "gpu", _UNCURED)
            elif vertex.stays_on_cpu:
                cut.arc("cpu", id, _NEVER)
            if vertex.is_assignment and not (vertex.gradient_bytes or vertex.is_fed_by_gpu):
                cut.arc("cpu", id, vertex.count * ASSIGNMENT_PRICE)
            if is_whole and vertex.gradient_bytes:
                # Part of the loss is computed on the CPU. The gradient has to go back too.
                cut.arc(id, "gpu", 2 * vertex.gradient_bytes + 4 * edit_price)
            for link in vertex.links:
                route, maker = link.route, vertices.get(link.route.step)
                start = outs.get(route.step, "cpu")
                gates = route.gates[::-1]
                if link.is_written and maker and maker.is_assignment:
                    start = route.step  # Its gate comes after the last write.
                elif maker and any(gate.is_state for gate in gates):
                    # Passing the maker's gate a second time would shut out those in between.
                    gates = [g for g in gates if all(g.key != own.key for own in maker.gates)]
                is_needed_on_host = bool(route.host_uses - has_run)
                if is_needed_on_host or (link.is_written and maker and maker.shares_array):
                    cut.arc("cpu", start, _NEVER)
                    gates = [
                        gate for gate in gates if gate.runs is Runs.WHEN_USED and not gate.line
                    ]
                end = cut.through(start, gates, maker, link, id)
                copies = link.count * (link.bytes + COPY_PRICE)
                can_download = vertex.download and vertex.download.key not in banned
                # One edit serves all of its links.
                down = copies + edit_price // len(vertex.links) if can_download else _NEVER
                cut.join(end, id, copies * bool(link.bytes > 8) if link.is_free else _NEVER, down)
        return cut

    def choose(
        self, banned: Collection[object] = (), other_bytes: int | None = None
    ) -> list[Choice]:
        """`other_bytes` is what a whole run has copied without a fault, if one is known."""
        edit_price = EDIT_PRICE
        if other_bytes is not None:
            cut = self._build(banned, 1, False)
            least = sum(sum(cut.traffic[key].values()) for key in cut.solve(1)[0])
            edit_price = max(int(EDIT_SHARE * (least + other_bytes)), EDIT_PRICE // 8)
        cut = self._build(banned, edit_price, other_bytes is not None)
        keys, on_gpu = cut.solve(edit_price)
        choices = [
            Choice(gate, [self.vertices[id].line], gate.key)
            for id, gate in cut.index_downloads.items()
            if id not in on_gpu
        ]
        groups: dict[Hashable, list[Choice]] = {}
        for key in keys:
            reached: list[Hashable] = [("after", key)]
            seen = set(reached)
            for each in reached:
                more = [n for n in cut.later[each] if n not in seen and each in on_gpu]
                reached += dict.fromkeys(more)
                seen.update(more)
            steps = [(n, self.vertices[n]) for n in reached if isinstance(n, int)]
            faults = [vertex.line for _, vertex in steps if vertex.is_fault]
            own = [Choice(cut.gates[key], faults)]
            own += [Choice(v.download, faults) for n, v in steps if v.download and n not in on_gpu]
            # Two faults on one line are apart, but two tensors that meet on the CPU are not.
            for number in [key, *(n for n, vertex in steps if not vertex.is_fault and n in on_gpu)]:
                if (other := groups.setdefault(number, own)) is not own:
                    own += [choice for choice in other if choice not in own]
            for choice in own:
                choice.group = key
                choices += [choice] * all(choice.gate.key != c.gate.key for c in choices)
            groups |= {number: own for number, group in groups.items() if group[0] in own}
        return sorted(choices, key=lambda choice: choice.gate.patch[0])
