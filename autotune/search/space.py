"""A rule's choices as a search space."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tilesched.arch.target import Target
from tilesched.autotune.cost_model.candidate import Candidate
from tilesched.errors import ArgumentError, ScheduleError
from tilesched.frontend.operator import Operator
from tilesched.ir.program import Program
from tilesched.schedule.handles import Refusal
from tilesched.schedule.schedule import Schedule
from tilesched.schedule.trace import Step, Trace
from tilesched.schedules import default_rule

Rule = Callable[[Schedule], object]
T = TypeVar("T")
_FEATURE_COST = 4  # the cost of extracting one stage's features, in primitives


@dataclass
class _Memo:
    """What a space's candidates share. Each entry holds the objects whose ids are in its key, to keep those valid."""

    primitives: dict[tuple[int, str, str], tuple[Program, Any]] = field(default_factory=dict)
    parts: dict[tuple[int, ...], tuple[object, Program, tuple[Step, ...], Any]] = field(default_factory=dict)
    choices: int = 0
    """The calls of `choose` so far, including those on copies that a rule then dropped."""


class _MemoisingSchedule(Schedule):
    """A schedule that memoises primitives, so that candidates with a common prefix of steps share that work."""

    memo: _Memo

    def choose(self, name: str, options: Sequence[T]) -> T:
        self.memo.choices += 1
        return super().choose(name, options)

    def _run(self, part: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        given, steps, choices = (part, self.program, *arguments), self.trace.steps, self.memo.choices
        result: T
        if found := self.memo.parts.get(key := tuple(map(id, given))):
            _, self.program, added, result = found
            self.trace = Trace(steps + added)
            return result
        result = part(self, *arguments)
        if self.memo.choices == choices:
            self.memo.parts[key] = given, self.program, self.trace.steps[len(steps) :], result
        return result

    def _outcome(self, primitive: Callable[..., tuple[Program, T]], arguments: Any, keywords: Any) -> tuple[Program, T]:
        named = [argument for argument in arguments if argument is not self.target]
        known, key = self.memo.primitives, (id(self.program), primitive.__name__, repr((named, keywords)))
        if key not in known:
            try:
                known[key] = self.program, super()._outcome(primitive, arguments, keywords)
            except Refusal as refusal:
                known[key] = self.program, str(refusal)
        if isinstance(outcome := known[key][1], str):
            raise Refusal(outcome)
        return outcome  # type: ignore[no-any-return]


class Space:
    """The schedules that `rule` can write. `sizes` are typical values for the operator's symbolic extents."""

    def __init__(self, operator: Operator, target: Target, rule: Rule | None, sizes: Mapping[str, int]) -> None:
        if rule is not None and not callable(rule):
            raise ArgumentError(f"rule must be a function that takes a Schedule, not {type(rule).__name__}.")
        self.operator, self.target, self.rule, self.sizes = operator, target, rule or default_rule, sizes
        self.refusal: ScheduleError | None = None
        """The first error that the rule raised, to explain an empty space."""
        self._memo = _Memo()
        self._realised = 0

    @property
    def effort(self) -> int:
        """The work done so far, in primitives applied. Unlike a clock, it gives the same search every time."""
        return len(self._memo.primitives) + self._realised * (_FEATURE_COST * len(self.operator.program.operations))

    def realise(self, preferred: Mapping[str, Any], rng: random.Random | None = None) -> Candidate | None:
        """Run the rule with the `preferred` choices where offered. Others are random with `rng`, else the first."""

        def choose(name: str, options: list[Any]) -> Any:
            if name in preferred and preferred[name] in options:
                return preferred[name]
            return rng.choice(options) if rng else options[0]

        trial = _MemoisingSchedule(self.operator, self.target, choose)
        trial.memo, self._realised = self._memo, self._realised + 1
        try:
            self.rule(trial)
        except ScheduleError as refusal:
            self.refusal = self.refusal or refusal
            return None
        (schedule := Schedule(self.operator, self.target)).restore(trial)
        return Candidate.of(schedule, self.sizes)


def open_choices(candidate: Candidate) -> dict[str, list[Any]]:
    """The options that the rule offered on the way to `candidate`, where there was more than one."""
    steps = (step for step in candidate.schedule.trace.steps if step.primitive == "choose")
    return {name: options for name, options in (step.arguments for step in steps) if len(options) > 1}
