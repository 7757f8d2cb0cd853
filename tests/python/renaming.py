"""Renames what a program's author has named, since no finding may depend on those names."""

import ast
import re

import numpy as np
import torch

# A program may define these, but a library calls or reads them by name.
_OF_LIBRARIES = {
    *(
        name
        for each in (torch.Tensor, torch.nn.Module, np.ndarray, list, dict)
        for name in dir(each)
    ),
    *("training_step", "validation_step", "configure_optimizers", "compute_loss", "param_groups"),
    *("weight", "bias", "training", "state", "update"),
}


def _imported(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def renamed(source: str, keep: tuple[str, ...] = ("result",)) -> str:
    """The same program on the same lines, with its comments. Each new name is `q` and a number.

    It renames variables, parameters, functions, classes, attributes that the program sets, and
    import aliases. An attribute or a parameter stays if a string, a library or a keyword that may
    go to a library has its name too.
    """
    nodes = list(ast.walk(ast.parse(source)))
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    functions = ast.FunctionDef | ast.AsyncFunctionDef
    definitions = [node for node in nodes if isinstance(node, functions | ast.ClassDef)]
    aliases = [node for node in nodes if isinstance(node, ast.alias) and node.name != "*"]
    stores = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    strings = {node.value for node in nodes if isinstance(node, ast.Constant)}

    def is_member(node: ast.AST) -> bool:
        owner = parents[node] if node in definitions else parents[parents[node]]
        return isinstance(owner, ast.ClassDef)

    def name_of(node: ast.AST) -> str:
        return next(filter(None, (getattr(node, f, None) for f in ("id", "attr", "name"))), "")

    def root_of(node: ast.AST) -> str:
        return root_of(node.value) if isinstance(node, ast.Attribute) else name_of(node)

    modules = set(map(_imported, aliases))
    members = {name_of(n) for n in stores + definitions if is_member(n) or hasattr(n, "attr")}
    foreign = {n.attr for n in nodes if isinstance(n, ast.Attribute) and root_of(n) in modules}
    fixed = members & (_OF_LIBRARIES | foreign | strings)
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    own_calls = {name_of(node) for node in definitions if not is_member(node)}
    keywords = [node for node in nodes if isinstance(node, ast.keyword) and node.arg]
    own_keywords = [k for k in keywords if name_of(getattr(parents[k], "func", k)) in own_calls]
    # A call of an object or a method may reach a parameter of the program's by its keyword.
    indirect = [k for k in keywords if k not in own_keywords]
    unsure = {k.arg for k in indirect if root_of(getattr(parents[k], "func", k)) not in modules}
    unsure = (unsure | strings) & (parameters | members)
    # `import a.b` binds `a`, and cannot be given another name.
    dotted = {_imported(alias) for alias in aliases if "." in alias.name and not alias.asname}
    variables = {name_of(n) for n in stores + definitions if not hasattr(n, "attr")}
    variables |= parameters | modules
    caught = {node.name for node in nodes if isinstance(node, ast.ExceptHandler)}
    kept = {"", *keep, *unsure, *dotted, *caught} | {n for n in fixed if n in variables}
    names = sorted(n for n in (variables | members - fixed) - kept if not n.startswith("__"))
    new = {name: f"q{number}" for number, name in enumerate(names)}

    lines = source.encode().splitlines(keepends=True)
    changes = set()

    def rename(name: str, line: int, column: int, text: str = "{}") -> None:
        if name in new:
            column = (
                re.compile(rf"(?<!\w){name}(?!\w)".encode()).search(lines[line - 1], column).start()
            )
            changes.add((line, column, len(name.encode()), text.format(new[name])))

    for node in nodes:
        if isinstance(node, ast.Name) or node in definitions:
            rename(name_of(node), node.lineno, node.col_offset)
        elif isinstance(node, ast.arg) or (
            node in own_keywords and node.arg in parameters | members
        ):
            rename(node.arg, node.lineno, node.col_offset)
        elif isinstance(node, ast.Attribute) and node.attr in members - fixed:
            rename(node.attr, node.end_lineno, node.end_col_offset - len(node.attr.encode()))
        elif isinstance(node, ast.Global | ast.Nonlocal):
            for name in node.names:
                rename(name, node.lineno, node.col_offset)
        elif node in aliases:
            name = node.asname or node.name
            text = "{}" if node.asname else f"{name} as {{}}"
            rename(name, node.end_lineno, node.end_col_offset - len(name.encode()), text)
    for line, column, length, text in sorted(changes, reverse=True):
        lines[line - 1] = (
            lines[line - 1][:column] + text.encode() + lines[line - 1][column + length :]
        )
    return b"".join(lines).decode()
