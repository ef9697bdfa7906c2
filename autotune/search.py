"""Search a space by the cost model: mutate the best candidates known, and propose a varied few."""

import random
from collections import Counter
from collections.abc import Mapping
from typing import Any

from tilesched.autotune.model import CostModel
from tilesched.autotune.space import Candidate, Choices, Space, open_choices

_GENERATIONS, _PARENTS = 6, 6
_LEADING_CHOICES = 2  # rules make their weightiest choices first, and candidates alike in those form a family
_CROWDING = 0.025  # how much slower each relative already chosen makes a candidate look


class Search:
    def __init__(self, space: Space, seed: int = 0) -> None:
        self.space, self.model, self.rng = space, CostModel(seed), random.Random(seed)
        self.known: dict[Choices, Candidate] = {}
        self.taken: set[Choices] = set()
        self._asked: set[str] = set()

    def admit(self, candidate: Candidate | None) -> None:
        if candidate:
            self.known.setdefault(candidate.choices, candidate)

    def _try(self, wishes: Mapping[str, Any]) -> None:
        if (key := repr(sorted(wishes.items()))) not in self._asked and tuple(wishes.items()) not in self.known:
            self._asked.add(key)
            self.admit(self.space.realise(wishes))

    def _seed(self, effort: int) -> None:
        """The rule's first options, under many settings of its leading choices, and some draws of all."""
        self._try({})
        if any(not open_choices(candidate) for candidate in self.known.values()):
            return
        for _ in range(effort // 10):
            self.admit(self.space.realise({}, self.rng))
        for _ in range(effort if self.known else 0):
            offered = list(open_choices(self.rng.choice(list(self.known.values()))).items())[:_LEADING_CHOICES]
            self._try({name: self.rng.choice(options) for name, options in offered})
        for _ in range(effort):
            if not self.known:
                self.admit(self.space.realise({}, self.rng))

    def _best(self, candidates: list[Candidate], count: int, crowd: Counter[Choices]) -> list[Candidate]:
        times = dict(zip(candidates, self.model.predict(candidates), strict=True))
        chosen: list[Candidate] = []
        while times and len(chosen) < count:
            best = min(times, key=lambda c: times[c] * (1 + _CROWDING * crowd[c.choices[:_LEADING_CHOICES]]))
            crowd[best.choices[:_LEADING_CHOICES]] += 1
            chosen.append(best)
            del times[best]
        return chosen

    def propose(self, count: int, effort: int, leaders: list[Candidate] | None = None) -> list[Candidate]:
        """Up to `count` candidates not proposed before, after trying about `effort` more.

        `leaders`, the fastest measured, breed whatever the model thinks of them.
        """
        if not self._asked:
            self._seed(effort // 2)
        for _ in range(_GENERATIONS):
            parents = self._best(list(self.known.values()), _PARENTS, Counter()) + (leaders or [])
            for parent in self.rng.choices(parents, k=effort // _GENERATIONS) if parents else ():
                if offered := open_choices(parent):
                    names = self.rng.sample(list(offered), min(self.rng.choice((1, 1, 2)), len(offered)))
                    self._try(dict(parent.choices) | {name: self.rng.choice(offered[name]) for name in names})
        chosen = self._best([c for key, c in self.known.items() if key not in self.taken], count, Counter())
        self.taken.update(candidate.choices for candidate in chosen)
        return chosen
