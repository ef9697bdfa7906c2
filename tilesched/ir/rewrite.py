"""Walking and rewriting expressions. Shared subexpressions are visited once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain

from tilesched.ir.expr import Call, Expr, Load, Sum, Var, call, cast, weighted_sum

DEEPEST = 128
"""The deepest expression a stage may have. The compiler recurses over it within Python's default stack limit."""


def walk(*roots: Expr) -> Iterator[Expr]:
    """Every distinct subexpression, children before their parents."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            if children := node.children:
                stack.append((node, True))
                for child in reversed(children):
                    stack.append((child, False))
            else:
                yield node


@lru_cache(1 << 12)
def depth(root: Expr) -> int:
    """The nodes on the longest path from `root` to a leaf."""
    depths: dict[Expr, int] = {}
    for node in walk(root):
        depths[node] = 1 + max((depths[child] for child in node.children), default=0)
    return depths[root]


def loads(*roots: Expr) -> list[Load]:
    return list(_loads(roots[0]) if len(roots) == 1 else dict.fromkeys(chain.from_iterable(map(_loads, roots))))


@lru_cache(1 << 15)  # a search asks this of the same few expressions for thousands of candidates
def _loads(root: Expr) -> tuple[Load, ...]:
    return tuple(node for node in walk(root) if isinstance(node, Load))


def reads_data(e: Expr) -> bool:
    """Whether `e` depends on a tensor, a scalar or a reducer's operand, and not only on positions and extents."""
    return bool(loads(e)) or any(var.kind in ("scalar", "operand") for var in e.variables)


def with_children(e: Expr, children: Sequence[Expr]) -> Expr:
    if tuple(children) == e.children:
        return e
    match e:
        case Sum(terms, offset):
            return weighted_sum(zip(children, (factor for _, factor in terms), strict=True), offset)
        case Call("cast", _, dtype):
            return cast(dtype, children[0])
        case Call(op):
            return call(op, *children)
    assert isinstance(e, Load)
    return Load(e.buffer, tuple(children), e.dtype)


def rewrite(e: Expr, change: Callable[[Expr], Expr | None]) -> Expr:
    """Rebuild `e` from its leaves up, replacing each node for which `change` returns an expression."""
    done: dict[Expr, Expr] = {}
    for node in walk(e):
        rebuilt = with_children(node, [done[child] for child in node.children])
        done[node] = change(rebuilt) or rebuilt
    return done[e]


def rewrite_loads(e: Expr, change: Callable[[Load], Expr | None]) -> Expr:
    """Apply `change` to each load exactly once, even where its parent then simplifies to the new load."""
    done: dict[Expr, Expr] = {}
    for node in walk(e):
        rebuilt = with_children(node, [done[child] for child in node.children])
        is_load = isinstance(node, Load)
        done[node] = (change(rebuilt) if is_load and isinstance(rebuilt, Load) else None) or rebuilt
    return done[e]


def substitute(e: Expr, values: Mapping[Var, Expr]) -> Expr:
    return _substituted(e, values, {})


def _substituted(e: Expr, values: Mapping[Var, Expr], done: dict[Expr, Expr]) -> Expr:
    """Not a closure: a recursive one is a reference cycle, and this is called often enough to keep the GC busy."""
    if isinstance(e, Var):
        return values.get(e, e)
    if e.variables.isdisjoint(values):
        return e
    if e not in done:
        done[e] = with_children(e, [_substituted(child, values, done) for child in e.children])
    return done[e]


def replaced(e: Expr, changes: Mapping[Expr, Expr]) -> Expr:
    """`e` with some subexpressions replaced, each as it stands in `e`."""
    done: dict[Expr, Expr] = {}
    for node in walk(e):
        done[node] = changes.get(node) or with_children(node, [done[child] for child in node.children])
    return done[e]
