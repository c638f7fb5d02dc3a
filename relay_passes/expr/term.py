"""Interned DAG nodes, and traversals that never recurse in the depth of the DAG."""

from __future__ import annotations

import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

T = TypeVar("T", bound="Term")


class _Reference(weakref.ref[Any]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


_live: dict[tuple[Any, ...], _Reference] = {}
# A WeakValueDictionary would run Python when a term dies, and a Ctrl-C that arrives there is lost.
_dead: list[_Reference] = []
_note_death = _dead.append
_serials, _lock = itertools.count(), threading.RLock()


class _Interned(type):
    """Equal fields give the same object, so `is` compares whole expressions."""

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        if (known := _live.get(key)) is not None and (term := known()) is not None:
            return term
        with _lock:
            while _dead:
                if _live.get((known := _dead.pop()).key) is known:
                    del _live[known.key]
            if (known := _live.get(key)) is None or (term := known()) is None:
                term = super().__call__(*fields)
                vars(term).update(serial=next(_serials), varies_with=term.dependencies())
                known = _Reference(term, _note_death)
                known.key = key
                _live[key] = known
            return term


class Term(metaclass=_Interned):
    """A node of an expression. Subclasses are frozen dataclasses, built positionally."""

    serial: int
    varies_with: frozenset[Term]
    """The axes and buffers below this node. Empty for constants and sizes."""

    @property
    def children(self) -> Sequence[Term]:
        return ()

    def rebuild(self, children: Sequence[Any]) -> Term:
        """The same operation on other children, simplified."""
        return self

    def dependencies(self) -> frozenset[Term]:
        found: frozenset[Term] = frozenset()
        for child in self.children:
            if not child.varies_with <= found:
                found = found | child.varies_with if found else child.varies_with
        return found


def walk(roots: Iterable[Term], enter: Callable[[Term], bool] | None = None) -> list[Term]:
    """Every node once, children first. `enter` says whose children to visit."""
    order: list[Term] = []
    seen: set[Term] = set()
    stack: list[tuple[Any, Iterator[Term]]] = [(None, iter(roots))]
    while stack:
        for term in stack[-1][1]:
            if term not in seen:
                seen.add(term)
                if (enter is None or enter(term)) and (children := term.children):
                    stack.append((term, iter(children)))
                    break
                order.append(term)
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def find(roots: Iterable[Term], kind: type[T]) -> list[T]:
    return list(_found(tuple(roots), kind))


@lru_cache(maxsize=4096)
def _found(roots: tuple[Term, ...], kind: type) -> tuple[Any, ...]:
    return tuple(term for term in walk(roots) if isinstance(term, kind))


def rewrite(roots: Sequence[T], change: Callable[[Any], Term]) -> list[T]:
    """Rebuild bottom-up, passing each rebuilt node through `change`."""
    done: dict[Term, Any] = {}
    for term in walk(roots):
        done[term] = change(_rebuilt(term, done))
    return [done[root] for root in roots]


def substitute(roots: Sequence[T], replacements: Mapping[Any, Term]) -> list[T]:
    """Replace nodes all at once. An atom's replacement is an `Index`."""
    leaves = frozenset(replacements)
    only_leaves = all(term in term.varies_with for term in leaves)

    done: dict[Term, Any] = dict(replacements)
    stack: list[Term] = [*reversed(roots)]
    entered: set[Term] = set()
    while stack:
        if (term := stack.pop()) in done:
            continue
        if term in entered:
            done[term] = _rebuilt(term, done)
        elif only_leaves and leaves.isdisjoint(term.varies_with):
            done[term] = term
        else:
            entered.add(term)
            stack += term, *reversed(term.children)
    return [done[root] for root in roots]


def expand(roots: Sequence[T], define: Callable[[Any], Term | None]) -> list[T]:
    """Replace each node that has a definition by that definition, itself expanded."""
    done: dict[Term, Any] = {}
    definitions: dict[Term, Term | None] = {}
    stack: list[Term] = list(roots)
    while stack:
        term = stack[-1]
        if term not in definitions:
            definition = definitions[term] = define(term)
            stack.extend(c for c in ([definition] if definition else term.children) if c not in done)
        elif stack.pop() not in done:
            definition = definitions[term]
            done[term] = done[definition] if definition else _rebuilt(term, done)
    return [done[root] for root in roots]


def _rebuilt(term: Term, done: Mapping[Term, Term]) -> Term:
    old = term.children
    new = list(map(done.__getitem__, old))
    return term if all(map(operator.is_, old, new)) else term.rebuild(new)
