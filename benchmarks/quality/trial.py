"""One run, from `init` to its scores. Every stage that was finished before is skipped."""

import json
import math
import shutil
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from benchmarks.alone import KEY, REROUTE, revised, variant_of
from dipaco.data.sources import Sources
from dipaco.model.device import choose_device
from dipaco.run.errors import DipacoError
from dipaco.run.events import silent
from dipaco.run.files import write_atomically
from dipaco.run.folder import RunFolder, holds_run
from dipaco.run.policy import Revision, Sharding
from dipaco.run.presets import load_config, overridden
from dipaco.run.schema import hash_of
from dipaco.training.lock_step import LockStep
from dipaco.training.synchronous import Synchronous
from dipaco.workflows.init import create_run
from dipaco.workflows.load_model import held_out, open_model
from dipaco.workflows.reshard import make_new_shards


@dataclass(frozen=True)
class Trial:
    name: str
    shape: tuple[str, ...]  # trials with one shape share the tokenizer, seed model, router and shards
    training: tuple[str, ...]
    reshard_at: float | None = None  # a share of the run
    one_peer: bool = False  # that trains each path in turn
    synchronous: bool = False


def rotate(trainer, stay_rounds):
    for turn in count():
        if not (lanes := trainer.unfinished()):
            return
        trainer.run_round([lanes[turn // stay_rounds % len(lanes)]])


@dataclass(frozen=True)
class Laboratory:
    out: Path
    preset: str
    data: tuple[str, ...]
    domain_texts: tuple[str, ...]
    device: str
    reroute_on: str = "test"

    def result(self, trial):
        file = self._file(trial)
        return json.loads(file.read_text()) if file.exists() else None

    def is_founded(self, trial):
        return holds_run(self._start(trial))

    def run(self, trial):
        device, start = choose_device(self.device), self._start(trial)
        if not holds_run(start):
            config = load_config(self.preset, trial.shape)
            create_run(start, config, Sources(self.data, config.data), KEY, device, silent)
        path, began = start.with_name(trial.name), time.process_time()
        if not holds_run(path):
            variant_of(start, trial.name, load_config(self.preset, [*trial.shape, *trial.training])).save_manifest()
        folder = RunFolder.open(path)
        try:
            if trial.reshard_at and not folder.phase.revision:
                folder = self._train_and_reshard(folder, trial.reshard_at, device)
            trainer = (Synchronous if trial.synchronous else LockStep)(folder, KEY, device, silent)
            if trial.one_peer:
                rotate(trainer, folder.config.training.stay_rounds)
            trainer.run()
        except DipacoError as error:
            if "diverged" not in str(error):
                raise
            result = {"validation": {"perplexity": math.inf}}
        else:
            result = {"cpu_seconds": round(time.process_time() - began), **self._scores(RunFolder.open(path), device)}
        write_atomically(self._file(trial), json.dumps(result).encode())
        shutil.rmtree(path)
        return trial

    def _train_and_reshard(self, folder, share, device):
        trainer, tokens = LockStep(folder, KEY, device, silent), share * folder.config.training.tokens_per_path
        while trainer.tokens_merged((lanes := trainer.unfinished())[0]) < tokens:
            trainer.run_round(lanes)
        config = overridden(folder.config, ["router.kind=discriminative"])
        new = make_new_shards(folder, config, KEY, self.data, device, silent)
        sharding = Sharding(router=new.router, index=new.index, shards=new.shards)
        return revised(folder, Revision(number=1, config=new.config, sharding=sharding))

    def _scores(self, folder, device):
        model = open_model(folder, device)
        texts = {split: held_out(folder, split) for split in ("validation", "test")} | {"domain": self.domain_texts}
        scores = {name: model.score(each) for name, each in texts.items() if each}
        if len(model.path_names) > 1:
            scores["rerouted"] = model.score(texts[self.reroute_on], reroute=REROUTE)
        return {name: {"perplexity": each.perplexity, "tokens": each.tokens} for name, each in scores.items()}

    def _start(self, trial):
        return self.out / "runs" / f"start-{hash_of(*trial.shape)[:12]}"

    def _file(self, trial):
        return self.out / "results" / f"{trial.name}.json"
