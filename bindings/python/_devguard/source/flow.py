"""The def-use graph of a file: which bindings a name can read, and which names read a binding.

Each question is answered on demand from the file's index, so its cost does not follow the file's
length.
"""

import ast
import bisect
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from _devguard.source import index
from _devguard.source.frames import MAX_CACHED
from _devguard.source.index import Comprehension, Function, Source, end_of, start_of

MAX_LINKS = 60  # Bindings of one read, or reads of one binding.

Binding = ast.Name | ast.arg
Loop = ast.For | ast.AsyncFor | ast.While
_Reaching = tuple[list[Binding], bool]  # With whether every path passes one of them.


def name_of(binding: Binding) -> str:
    return binding.arg if isinstance(binding, ast.arg) else binding.id


def loop_around(file: Source, node: ast.AST) -> Loop | None:
    """The innermost one that runs the node on every turn. What a `for` runs through is outside."""
    for inner, outer in itertools.pairwise(file.ancestors(node)):
        if isinstance(outer, Function | ast.Lambda):
            break
        if isinstance(outer, Loop) and inner is not getattr(outer, "iter", None):
            return outer
    return None


def inner_binding(file: Source, name: str, node: ast.AST) -> Binding | None:
    """The variable of a comprehension or a lambda around the node."""
    for outer in itertools.takewhile(lambda n: not isinstance(n, ast.stmt), file.ancestors(node)):
        heads: list[ast.AST] = [outer.args] if isinstance(outer, ast.Lambda) else []
        if isinstance(outer, Comprehension) and not file.contains(outer.generators[0].iter, node):
            heads = [loop.target for loop in outer.generators]
        for part in (part for head in heads for part in ast.walk(head)):
            if isinstance(part, Binding) and name_of(part) == name:
                return part
    return None


@functools.lru_cache(8 * MAX_CACHED)
def _bindings(file: Source, name: str, scope: ast.AST) -> list[Binding]:
    def binds(node: Binding) -> bool:
        statement = file.statement(node)
        is_declaration = isinstance(statement, ast.AnnAssign) and statement.value is None
        # `x += 1` keeps the tensor, and so counts as a read and a write.
        is_update = isinstance(statement, ast.AugAssign)
        return not (is_declaration or is_update or inner_binding(file, name, node))

    return list(filter(binds, file.find("binding", name, scope)))


def home_of(file: Source, name: str, node: ast.AST) -> ast.AST | None:
    """The function or module whose variable the name is, at that node."""
    scopes = (n for n in file.ancestors(node) if isinstance(n, Function | ast.Module))
    return next((scope for scope in scopes if _bindings(file, name, scope)), None)


def _before(file: Source, found: list[Binding], block: list[ast.stmt], end: Any) -> _Reaching:
    """The bindings of a block that still hold at a position in it."""
    reaching: list[Binding] = []
    while block and len(reaching) < MAX_LINKS:
        count = bisect.bisect_left(found, end, key=start_of)
        if count == 0 or start_of(found[count - 1]) < start_of(block[0]):
            break
        statement = block[bisect.bisect(block, start_of(found[count - 1]), key=start_of) - 1]
        own, is_certain = _after(file, found, statement)
        reaching += own
        if is_certain:
            return reaching, True
        end = start_of(statement)
    return reaching, False


def _leaving(file: Source, found: list[Binding], block: list[ast.stmt]) -> _Reaching:
    if not block or isinstance(block[-1], ast.Return | ast.Raise):
        return [], bool(block)
    return _before(file, found, block, end_of(block[-1]))


def _in_header(file: Source, found: list[Binding], statement: ast.AST) -> list[Binding]:
    first = bisect.bisect_left(found, start_of(statement), key=start_of)
    return list(itertools.takewhile(lambda b: file.statement(b) is statement, found[first:]))


def _after(file: Source, found: list[Binding], statement: ast.stmt) -> _Reaching:
    own = _in_header(file, found, statement)
    blocks = index.blocks_of(statement)
    ways = [_leaving(file, found, block) for block in blocks]
    is_certain = bool(own) and not isinstance(statement, Loop)
    if isinstance(statement, ast.If):
        is_certain |= len(ways) == 2 and all(certain for _, certain in ways)
    elif isinstance(statement, ast.With | ast.AsyncWith | ast.Try):
        is_certain |= all(certain for _, certain in ways)
    return own + [binding for way, _ in ways for binding in way], is_certain


def reaching(file: Source, name: str, node: ast.AST) -> _Reaching:
    """The bindings that the name can have where this node's statement starts, the latest first.

    Of an outer scope's variable, those that hold at the end of that scope.
    """
    if inner := inner_binding(file, name, node):
        return [inner], True
    home: Any = home_of(file, name, node)
    if home is None:
        return [], False
    found = _bindings(file, name, home)
    bindings: list[Binding] = []
    is_certain = False
    if home is not file.scope(node):
        bindings, is_certain = _before(file, found, home.body, end_of(home.body[-1]))
    else:
        inside = itertools.takewhile(lambda n: n is not home, file.ancestors(node))
        for statement in (n for n in inside if isinstance(n, ast.stmt)):
            earlier, is_certain = _before(file, found, file.block(statement), start_of(statement))
            bindings += earlier
            outer = file.parents[statement]
            if not is_certain and isinstance(outer, ast.stmt) and outer is not home:
                bindings += (own := _in_header(file, found, outer))
                is_certain = bool(own)
                if isinstance(outer, Loop) and not is_certain:
                    bindings += _leaving(file, found, outer.body)[0]
            if is_certain:
                break
    if not is_certain and isinstance(found[0], ast.arg):
        bindings, is_certain = [*bindings, found[0]], True
    return list(dict.fromkeys(bindings)), is_certain


def definitions(file: Source, read: ast.Name) -> list[Binding]:
    return reaching(file, read.id, read)[0]


@functools.lru_cache(MAX_CACHED)
def reads(file: Source, binding: Binding) -> list[ast.Name]:
    """The names that may see this binding's value, up to MAX_LINKS of them."""
    name = name_of(binding)
    names = file.within("name", name, file.scope(binding))
    first = bisect.bisect_left(names, binding.lineno, key=lambda node: node.lineno)
    # Those above it can run later, in a loop or a function.
    return [
        node
        for node in [*names[first : first + MAX_LINKS], *names[max(first - MAX_LINKS, 0) : first]]
        if isinstance(node.ctx, ast.Load) or isinstance(file.parents[node], ast.AugAssign)
        if binding in definitions(file, node)
    ]


def value_of(file: Source, target: ast.AST) -> ast.expr | None:
    """What an assignment gives the target, also as one of `a, b = 0, 1`."""
    parent = file.parents[target]
    if isinstance(parent, ast.Assign | ast.AnnAssign | ast.NamedExpr):
        return parent.value if target is not parent.value else None
    whole = value_of(file, parent) if isinstance(parent, ast.Tuple | ast.List) else None
    targets, values = getattr(parent, "elts", []), getattr(whole, "elts", [])
    is_spread = any(isinstance(item, ast.Starred) for item in [*targets, *values])
    return (
        values[targets.index(target)]
        if values and len(values) == len(targets) and not is_spread
        else None
    )


def targets_of(file: Source, path: ast.AST) -> Sequence[ast.AST]:
    """A variable's definitions, or what sets an attribute in the class or else the function."""
    if not isinstance(path, ast.Attribute):
        return definitions(file, path) if isinstance(path, ast.Name) else []
    owner = file.class_around(path) or file.scope(path)
    return [n for n in file.find("target", ast.unparse(path)) if file.contains(owner, n)]


def only_value(file: Source, path: ast.AST) -> ast.expr | None:
    """The value of a variable or an attribute that can come from just one assignment."""
    targets = [] if getattr(path, "id", "") in file.rebound_from_outside else targets_of(file, path)
    return value_of(file, targets[0]) if len(targets) == 1 else None


def is_written(file: Source, read: ast.expr) -> bool:
    """Whether this use writes into the tensor or container."""
    node: ast.AST = read
    while getattr(outer := file.parents[node], "value", None) is node:
        if not isinstance(outer, ast.Subscript | ast.Attribute):
            break
        node = outer
    method = getattr(node, "attr", "") if getattr(outer, "func", None) is node else ""
    return (
        isinstance(getattr(node, "ctx", None), ast.Store)
        or getattr(outer, "arg", "") == "out"
        or method in ("append", "extend", "insert", "update", "fill")
        or (method.endswith("_") and not method.endswith("__") and method != "requires_grad_")
    )


def qualified(file: Source, node: ast.AST) -> str:
    """Such as "numpy.arange" for `np.arange`. Empty unless it is imported or built in."""
    if isinstance(node, ast.Attribute):
        return f"{owner}.{node.attr}" if (owner := qualified(file, node.value)) else ""
    return _qualified_name(file, node.id, node) if isinstance(node, ast.Name) else ""


def _qualified_name(file: Source, name: str, near: ast.AST) -> str:
    if home_of(file, name, near) or inner_binding(file, name, near):
        return ""
    for alias in file.find("import", name)[-1:]:
        origin = getattr(file.parents[alias], "module", None)
        whole = alias.name if alias.asname or origin else name
        return f"{origin}.{whole}" if origin else str(whole)
    if file.find("function", name, file.tree) or file.find("class", name):
        return ""
    # A notebook's cell uses what an earlier one has imported.
    value = vars(sys.modules["__main__"]).get(name)
    if type(value) is ModuleType:
        return value.__name__
    return f"builtins.{name}" if name in vars(sys.modules["builtins"]) else ""


def spelling_of(file: Source, module: str, near: ast.AST) -> str:
    """How the file spells a module such as "torch.nn" at that node. Empty if it cannot."""
    aliases = [a for a in file.find("imports", "") if file.contains(file.scope(a), near)]
    names = [a.asname or a.name.partition(".")[0] for a in aliases]
    for name in [*names, module.rpartition(".")[2]]:
        if _qualified_name(file, name, near) == module:
            return name
    outer, _, last = module.rpartition(".")
    return f"{owner}.{last}" if outer and (owner := spelling_of(file, outer, near)) else ""


def modules_named(name: str) -> Iterator[object]:
    """A relative import gives only the end of the module's name."""
    modules, ending = sys.modules.copy(), f".{name}"
    return (module for key, module in modules.items() if key.endswith(ending) or key == name)


def _definition(file: Source, node: ast.AST) -> tuple[Source, ast.AST] | None:
    """The `def` or `class` of the user's that an expression names."""
    module, _, name = qualified(file, node).rpartition(".")
    home: Source | None = file
    if module:
        paths = (getattr(m, "__dict__", {}).get("__file__") for m in modules_named(module))
        home = next((index.load(p) for p in paths if p and index.is_editable(p)), None)
    elif isinstance(node, ast.Name) and not definitions(file, node):
        name = node.id
    if home is None:
        return None
    found = [*home.find("function", name), *home.find("class", name)]
    found = [each for each in found if not isinstance(home.parents[each], ast.ClassDef)]
    return (home, found[0]) if len(found) == 1 else None


def _method(file: Source, owner: ast.AST | None, *names: str) -> tuple[Source, Function] | None:
    methods = (m for name in names for m in file.find("function", name))
    return next(((file, m) for m in methods if file.parents[m] is owner), None)


def callee(file: Source, call: ast.Call) -> tuple[Source, Function] | None:
    """The function of the user's that a call runs, as far as the source shows it."""
    if found := _definition(file, call.func):
        return (
            (found[0], found[1]) if isinstance(found[1], Function) else _method(*found, "__init__")
        )
    receiver, method = index.method_call(call) or (call.func, "")
    if (
        method
        and is_instance(file, receiver)
        and (own := _method(file, file.class_around(call), method))
    ):
        return own
    for instance, names in (receiver, [method]), (call.func, ["forward", "__call__"]):
        made = only_value(file, instance)
        while (step := index.method_call(made)) and step[1] in ("to", "cuda", "eval", "train"):
            made = step[0]
        found = _definition(file, made.func) if isinstance(made, ast.Call) else None
        if found and (own := _method(*found, *names)):
            return own
    return None


def is_instance(file: Source, node: ast.AST) -> bool:
    """Whether it is the first parameter of a method, which is `self` by custom."""
    bindings = definitions(file, node) if isinstance(node, ast.Name) else []
    return len(bindings) == 1 and bindings[0] is instance_of(file, file.scope(bindings[0]))


def instance_of(file: Source, function: ast.AST) -> ast.arg | None:
    if not isinstance(function, Function) or not isinstance(file.parents[function], ast.ClassDef):
        return None
    is_static = any(getattr(each, "id", "") == "staticmethod" for each in function.decorator_list)
    return None if is_static else next(iter(function.args.posonlyargs + function.args.args), None)


def arguments(
    file: Source, function: Function, call: ast.Call
) -> Iterator[tuple[ast.arg, ast.expr]]:
    """Each parameter of a function in that file, with the expression that the call gives it."""
    head = function.args
    positional = [a for a in head.posonlyargs + head.args if a is not instance_of(file, function)]
    plain = itertools.takewhile(lambda node: not isinstance(node, ast.Starred), call.args)
    yield from zip(positional, plain, strict=False)
    named = {a.arg: a for a in positional + head.kwonlyargs}
    yield from ((named[k.arg], k.value) for k in call.keywords if k.arg in named)


def default_of(file: Source, parameter: ast.arg) -> ast.expr | None:
    head: Any = file.parents[parameter]
    positional = head.posonlyargs + head.args
    pairs = [
        *zip(positional[::-1], head.defaults[::-1], strict=False),
        *zip(head.kwonlyargs, head.kw_defaults, strict=True),
    ]
    return next((default for each, default in pairs if each is parameter), None)
