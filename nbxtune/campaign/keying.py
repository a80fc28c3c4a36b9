"""From listed shapes to keys, each with the shape that it is timed at and the shapes that prove it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from nbxtune.campaign.derivation import Derivation
from nbxtune.campaign.document import Node
from nbxtune.campaign.formulas import as_size
from nbxtune.campaign.inputs import DeclaredInputs
from nbxtune.campaign.rows import Listed
from nbxtune.campaign.sizes import SizeSearch, ragged_sizes, vectorised_sizes
from nbxtune.core.buckets import BucketRule
from nbxtune.core.keys import Bucket, Key, Shape, Value
from nbxtune.core.plan import KeyPlan, Problem

_MOST_LISTED_PROVEN = 16


@dataclass(frozen=True)
class KeyMaker:
    kernel: str
    node: Node
    key_names: Sequence[str] | None
    rules: Mapping[str, BucketRule]
    inputs: DeclaredInputs | None
    search: SizeSearch

    def group(self, shapes: Iterable[Listed]) -> dict[Key, list[Listed]]:
        """The listed shapes under their keys, each list with its largest first."""
        first_spelling: dict[object, Key] = {}
        groups: dict[Key, list[Listed]] = defaultdict(list)
        for listed in shapes:
            key = self._key(listed)
            groups[first_spelling.setdefault((key.dtype, frozenset(key.parts)), key)].append(listed)
        _refuse_overlaps(groups)
        return {key: sorted(group, key=self._bulk, reverse=True) for key, group in groups.items()}

    def plan(self, key: Key, timed: Listed, others: Iterable[Listed]) -> KeyPlan:
        buckets = buckets_of(key)
        shapes = [timed.shape]
        if buckets:
            lowest = {name: bucket.low for name, bucket in buckets.items()}
            highest = {name: bucket.high for name, bucket in buckets.items()}
            # Sizes that always move together would hide a kernel that takes one for another.
            crossed = [highest | {name: low} for name, low in lowest.items() if len(buckets) > 1]
            for aims in (lowest, highest, ragged_sizes(buckets), *crossed, vectorised_sizes(buckets)):
                shapes.append(self.nearest_legal(aims, buckets, timed) or timed.shape)
                self._require_held(key, shapes[-1], timed)
        others = list(others)
        variants = {_variant(timed, buckets): timed}
        for listed in others:
            variants.setdefault(_variant(listed, buckets), listed)
        shapes += [listed.shape for listed in (*variants.values(), *others[:_MOST_LISTED_PROVEN])]
        distinct: dict[object, Shape] = {}
        for shape in shapes:
            distinct.setdefault(frozenset(shape.items()), shape)
        first, *rest = (
            Problem(shape, key.dtype, self.inputs.at(shape, key.dtype) if self.inputs else None)
            for shape in distinct.values()
        )
        return KeyPlan(key, first, tuple(rest))

    def nearest_legal(
        self, aims: Mapping[str, int], buckets: Mapping[str, Bucket], at: Listed
    ) -> Shape | None:
        sizes = self.search.nearest(aims, buckets, at.derivation, {**at.shape, "dtype": at.dtype})
        return None if sizes is None else at.derivation.complete(at.shape | sizes, at.dtype)

    def idle_names(self, bucketed: Iterable[str], derivation: Derivation) -> list[str]:
        """The bucketed names whose other sizes would give the very same inputs, and so prove nothing."""
        if self.inputs is None:
            return []
        used = derivation.feeding(self.inputs.shape_names)
        return [name for name in bucketed if name not in used]

    def replan(self, key: Key, shape: Shape, listed: Sequence[Listed]) -> KeyPlan | None:
        """The plan of a stored key, whose buckets and sizes need not be listed any more."""
        buckets = buckets_of(key)
        timed = self._adopt(key, shape, listed)
        if timed is None or self.idle_names(buckets, timed.derivation) or not key.holds(timed.shape):
            return None
        aims = {name: size for name in buckets if isinstance(size := timed.shape[name], int)}
        legal = self.nearest_legal(aims, buckets, timed)
        if legal is None:
            return None
        others = [each for each in listed if each.dtype == key.dtype and key.holds(each.shape)]
        return self.plan(key, replace(timed, shape=legal), others)

    def _adopt(self, key: Key, shape: Shape, listed: Sequence[Listed]) -> Listed | None:
        """The stored shape with the expressions of the row that fits it best."""
        fixed = dict(key.parts)
        needed = {name for condition in self.search.conditions for name in condition.expression.names}
        fits = []
        kinds = {(tuple(each.shape), each.derivation.signature): each for each in listed}
        for model in kinds.values():
            derivation = model.derivation.without(fixed)
            wanted = needed.union(
                self.inputs.shape_names if self.inputs else model.shape, derivation.formulas
            )
            if derivation.feeding(wanted) <= {*shape, *derivation.formulas, "dtype"}:
                fits.append(Listed(derivation.complete(shape, key.dtype), key.dtype, derivation, model.row))
        # Where a row with an expression and a row without both explain the shape, the expression is safer.
        return max(
            fits,
            key=lambda fit: (
                fit.shape == shape,
                fit.row.sources.keys() == shape.keys(),
                len(fit.derivation.formulas),
            ),
            default=None,
        )

    def _key(self, listed: Listed) -> Key:
        bucketed = [name for name in listed.shape if name in self.rules]
        for name in self.idle_names(bucketed, listed.derivation):
            self.node.at("buckets", name).fail(
                f"{name} is bucketed, but no input depends on it, so its other sizes cannot be proven. "
                f"Use {name} in `inputs`, or bucket a name that they use."
            )
        names = self.key_names
        if names is None:
            # A name that follows a bucketed one has no single value in the key.
            varying = listed.derivation.following(bucketed)
            names = [name for name in listed.shape if name in self.rules or name not in varying]
        return Key(self.kernel, listed.dtype, tuple((name, self._part(name, listed)) for name in names))

    def _part(self, name: str, listed: Listed) -> Value | Bucket:
        value = listed.shape[name]
        if name not in self.rules:
            return value
        source = listed.row.sources[name]
        if (size := as_size(value)) is None:
            source.fail(f"{name} is bucketed, but {value!r} is not a size. Use a whole number, 0 or more.")
        try:
            return self.rules[name].bucket(size)
        except ValueError as error:
            source.fail(f"for {name}, {error}")

    def _bulk(self, listed: Listed) -> tuple[int, int]:
        sizes = {name: max(size, 1) for name, size in listed.shape.items() if type(size) is int}
        return math.prod(sizes[name] for name in self.rules if name in sizes), math.prod(sizes.values())

    def _require_held(self, key: Key, shape: Shape, timed: Listed) -> None:
        for name, part in key.parts:
            if not isinstance(part, Bucket) and shape[name] != part:
                self.node.at("key").fail(
                    f"{name} is exact in the key, but it follows a bucketed name "
                    f"(`{timed.derivation.formulas[name].expression}`), so the key would be true at one size "
                    f"only. Leave {name} out of `key`, or bucket it too."
                )


def buckets_of(key: Key) -> dict[str, Bucket]:
    return {name: part for name, part in key.parts if isinstance(part, Bucket)}


def _variant(listed: Listed, buckets: Mapping[str, Bucket]) -> object:
    """What sets a listed shape apart from others in its key, other than its place in the buckets."""
    varying = listed.derivation.following(buckets)
    formulas = listed.derivation.formulas
    return frozenset(
        (name, formulas[name].expression if name in varying and name in formulas else value)
        for name, value in listed.shape.items()
        if name not in buckets
    )


def _refuse_overlaps(groups: Mapping[Key, Sequence[Listed]]) -> None:
    """A name has one bucket rule, so only keys with different names can meet, and only in equal parts."""
    by_names: dict[frozenset[str], list[Key]] = defaultdict(list)
    for key in groups:
        by_names[frozenset(dict(key.parts))].append(key)

    def projected(key: Key, names: frozenset[str]) -> object:
        return key.dtype, frozenset(part for part in key.parts if part[0] in names)

    for (names, keys), (other_names, other_keys) in combinations(by_names.items(), 2):
        shared = names & other_names
        earlier = {projected(key, shared): key for key in keys}
        for key in other_keys:
            if rival := earlier.get(projected(key, shared)):
                groups[key][0].row.source.fail(
                    f"the key {key.sizes!r} overlaps {rival.sizes!r} from line "
                    f"{groups[rival][0].row.source.line}, so a launch could belong to both. "
                    "Give the rows the same names, or list the key's names in `key`."
                )
