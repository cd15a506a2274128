"""Which trials the table needs, given the results so far."""

from dataclasses import dataclass

from benchmarks.quality.trial import Laboratory, Trial
from benchmarks.quality.tuning import Rates, search
from dipaco.run.presets import load_config

ARMS = ("diloco", "auto")
ROUNDS = 30


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    peers: int
    planned: int  # the peers that the run's length is for
    rounds: int = ROUNDS
    alone: bool = False  # on one source
    live: bool = False  # in a swarm on loopback, against DiLoCo under `train`

    @property
    def is_tuned(self):
        """The others ask whether a run loses where paths don't pay, with DiLoCo's rates at four peers."""
        return self.name == str(self.planned)


CASES = (
    Case("4", "4 peers", 4, 4),
    Case("16", "16 peers", 16, 16),
    Case("live", "4 volunteers in a live swarm", 4, 4, live=True),
    Case("alone", "4 peers, one source", 4, 4, alone=True),
    Case("short", "4 peers, a fifth of the tokens", 4, 4, ROUNDS // 5),
    Case("2", "2 peers, the tokens of 4", 2, 4),
    Case("1", "1 peer, the tokens of 4", 1, 4),
)


@dataclass(frozen=True)
class Grid:
    laboratory: Laboratory
    settings: tuple[str, ...]
    seeds: int
    budgets: dict[str, tuple[int, int]]  # of trials, for each arm in each case that is tuned
    source: str | None  # for the case that has one alone

    @property
    def config(self):
        return load_config(self.laboratory.preset, self.settings)

    def tuning(self, case, arm):
        """Return the search, with the trial that it waits for.

        DiLoCo starts from its best with fewer peers. The other arm tries the preset's rates, and then DiLoCo's best.
        """
        if case.live:
            return self.tuning(CASES[0], arm)
        config = self.config
        starts = [Rates(config.training.learning_rate, config.outer.learning_rate, config.outer.momentum)]
        if (case, arm) != (CASES[0], "diloco"):
            before = self.tuning(case if case.is_tuned and arm != "diloco" else CASES[0], "diloco")
            if before.to_try or not case.is_tuned:
                return before
            starts = [*starts * (arm != "diloco"), before.best]

        def perplexity_at(rates):
            result = self.laboratory.result(self.trial(case, arm, 0, rates))
            return result and result["validation"]["each_window"]

        found = search(starts, self.budgets[arm][CASES.index(case)], perplexity_at)
        return found._replace(to_try=found.to_try and self.trial(case, arm, 0, found.to_try))

    def trial(self, case, arm, seed, rates):
        config, case = self.config, CASES[0] if case.live and arm == "diloco" else case
        length = (
            f"training.tokens_per_path={case.planned * case.rounds * config.round_tokens}",
            f"training.least_rounds={case.rounds}",  # so that both arms train exactly those tokens
        )
        shape = length if arm == "auto" else ("model.experts=[1]", f"training.tokens_per_path={config.round_tokens}")
        warmup = f"training.warmup_steps={case.planned * config.training.warmup_steps}"  # not for the seed model
        training = (*length, warmup, f"training.trainers_per_path={case.peers}", *rates.settings())
        name = f"{case.name}-{arm}-seed{seed}-{'-'.join(map(str, rates))}"
        shape = (*self.settings, f"seed={seed}", *shape)
        return Trial(name, shape, training, self.source if case.alone else None, case.peers * case.live)

    def seeds_of(self, case):
        return range(self.seeds if case.is_tuned else 1)

    def results(self, case, arm):
        """By seed, once the tuning is over."""
        tuning = self.tuning(case, arm)
        if tuning.to_try:
            return {}
        found = {seed: self.laboratory.result(self.trial(case, arm, seed, tuning.best)) for seed in self.seeds_of(case)}
        return {seed: each for seed, each in found.items() if each and "test" in each}

    def next_trials(self, names):
        """First seeds come first, so a table that is cut short has every row."""
        trials = []
        for seed in range(self.seeds):
            for case in (each for each in CASES if each.name in names and seed in self.seeds_of(each)):
                for arm in ARMS:
                    tuning = self.tuning(case, arm)
                    trials.append(tuning.to_try or self.trial(case, arm, seed, tuning.best))
        return [each for each in dict.fromkeys(trials) if self.laboratory.result(each) is None]
