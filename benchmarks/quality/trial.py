"""One run, from `init` to its scores. Every stage that was finished before is skipped."""

import gzip
import json
import math
import shutil
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from benchmarks.alone import KEY, variant_of
from dipaco.data.sources import Sources
from dipaco.model.device import choose_device
from dipaco.routing.scoring import Totals
from dipaco.run.errors import DipacoError
from dipaco.run.events import silent
from dipaco.run.files import write_atomically
from dipaco.run.folder import RunFolder, holds_run
from dipaco.run.presets import load_config, overridden
from dipaco.run.schema import hash_of
from dipaco.run.tickets import TICKET_FILE
from dipaco.storage.logs import load_logs
from dipaco.training.lock_step import LockStep
from dipaco.workflows.init import create_run
from dipaco.workflows.load_model import held_out, open_model
from tests.support.processes import Swarm

TEST_SHARE = 0.6  # of each source's held-out documents, from the end. The others were used to try designs


@dataclass(frozen=True)
class Trial:
    name: str
    shape: tuple[str, ...]  # trials with one shape share the tokenizer, seed model, router and shards
    training: tuple[str, ...]
    source: str | None = None  # the only one that it reads
    volunteers: int = 0  # real processes, in place of `train`


def by_source(*files):
    """Return the texts of JSON Lines files, by their field `source`."""
    texts = defaultdict(list)
    for file in map(Path, files):
        with (gzip.open if file.suffix == ".gz" else open)(file, "rb") as lines:
            for record in map(json.loads, lines):
                texts[record["source"]].append(record["text"])
    return texts


def scores_by_source(model, file, only=None):
    """Score the test documents of a file, overall and for each source."""
    held = {
        name: texts[-int(TEST_SHARE * len(texts)) :] for name, texts in by_source(file).items() if only in (None, name)
    }
    source_of = {text: name for name, texts in held.items() for text in texts}
    totals = {name: Totals(model.path_names) for name in held}
    overall = model.score(list(source_of), on_scored=lambda text, *scored: totals[source_of[text]].add(*scored))
    return {**_figures(overall), "sources": {name: _figures(each.score()) for name, each in sorted(totals.items())}}


def _figures(score):
    return {"perplexity": score.perplexity, "each_window": score.perplexity_each_window, "tokens": score.tokens}


def _train_in_a_swarm(start, path, volunteers):
    shutil.copy(start / TICKET_FILE, path)
    with tempfile.TemporaryDirectory() as scratch, Swarm(Path(scratch), cold=True) as swarm:
        founder, address = swarm.bootstrap(path)
        for peer in [swarm.join(f"peer{number}", address) for number in range(volunteers)]:
            peer.finish(seconds=None)
        founder.wait_for("has its final model")


@dataclass(frozen=True)
class Laboratory:
    out: Path
    preset: str
    data: tuple[str, ...]
    device: str
    test_file: Path | None = None  # in place of the run's own test split

    def result(self, trial):
        file = self._file(trial)
        return json.loads(file.read_text()) if file.exists() else None

    def is_founded(self, trial):
        return holds_run(self._start(trial))

    def run(self, trial):
        device, start = choose_device(self.device), self._start(trial)
        if not holds_run(start):
            config = load_config(self.preset, trial.shape)
            create_run(start, config, Sources(self._data_of(trial), config.data), KEY, device, silent)
        path, began = start.with_name(trial.name), time.process_time()
        if not holds_run(path):
            config = overridden(RunFolder.open(start).manifest.config, trial.training)
            variant_of(start, trial.name, config).save_manifest()
        try:
            if trial.volunteers:
                _train_in_a_swarm(start, path, trial.volunteers)
            else:
                LockStep(RunFolder.open(path), KEY, device, silent).run()
        except DipacoError as error:
            if "diverged" not in str(error):
                raise
            result = {"validation": {"perplexity": math.inf, "each_window": math.inf}}
        else:
            result = {"cpu_seconds": round(time.process_time() - began), **self._scores(trial, path, device)}
        write_atomically(self._file(trial), json.dumps(result).encode())
        shutil.rmtree(path)
        return trial

    def _data_of(self, trial):
        if not trial.source:
            return self.data
        file = self.out / "runs" / f"{self._start(trial).name}.jsonl"
        texts = by_source(*self.data)[trial.source]
        write_atomically(file, "".join(json.dumps({"text": each}) + "\n" for each in texts).encode())
        return [str(file)]

    def _scores(self, trial, path, device):
        model = open_model(folder := RunFolder.open(path), device)
        logs = [log for log in load_logs(folder).values() if log.rules.slot == 0]
        scores = {"paths": folder.phase.paths, "trained": sum(sum(log.tokens_by_key.values()) for log in logs)}
        scores["validation"] = _figures(model.score(held_out(folder, "validation")))
        if self.test_file:
            return scores | {"test": scores_by_source(model, self.test_file, trial.source)}
        return scores | {"test": _figures(model.score(held_out(folder, "test")))}

    def _start(self, trial):
        return self.out / "runs" / f"start-{hash_of(*trial.shape, trial.source)[:12]}"

    def _file(self, trial):
        return self.out / "results" / f"{trial.name}.json"
