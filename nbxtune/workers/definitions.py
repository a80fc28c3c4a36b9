"""Picks from a script the statements that one of its names depends on."""

from __future__ import annotations

import ast
from collections.abc import Iterator

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_INNER_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_CHANGING_METHODS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "sort"}
# Changes to these decide what an import finds and does.
_ALWAYS_NEEDED = {"sys", "os"}


def needed_for(name: str, script: ast.Module) -> ast.Module:
    statements = [(statement, set(_bound(statement))) for statement in script.body]
    wanted = {name, *_ALWAYS_NEEDED}
    kept: set[ast.stmt] = set()
    while fresh := [
        statement
        for statement, bound in statements
        if statement not in kept and (bound & wanted or _is_special_import(statement))
    ]:
        kept.update(fresh)
        wanted.update(used for statement in fresh for used in _used(statement))
    return ast.Module([statement for statement in script.body if statement in kept], [])


def _is_special_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.ImportFrom) and (
        statement.module == "__future__" or statement.names[0].name == "*"
    )


def _bound(node: ast.AST) -> Iterator[str]:
    """The names that it gives a value, or whose value it changes."""
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            yield node.name
        case ast.alias():
            yield node.asname or node.name.partition(".")[0]
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            yield from _root(node)
        case ast.Call(func=ast.Attribute(attr=method)) if method in _CHANGING_METHODS:
            yield from _root(node.func)
    if not isinstance(node, (*_SCOPES, *_INNER_SCOPES)):
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)


def _root(node: ast.AST) -> Iterator[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    if isinstance(node, ast.Name):
        yield node.id


def _used(node: ast.AST) -> set[str]:
    """Without a function's own names: a kernel's `x` is not the script's."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        body = node.body if isinstance(node.body, list) else [node.body]
        own = {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)} | _assigned(body)
        outside = [
            node.args,
            *getattr(node, "decorator_list", ()),
            *filter(None, [getattr(node, "returns", None)]),
        ]
        return set().union(*map(_used, body)) - own | set().union(*map(_used, outside))
    used = set().union(*map(_used, ast.iter_child_nodes(node)))
    if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
        return used - _assigned([loop.target for loop in node.generators])
    return used


def _assigned(nodes: list[ast.stmt] | list[ast.expr]) -> set[str]:
    inside = (each for node in nodes for each in ast.walk(node))
    return {each.id for each in inside if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
