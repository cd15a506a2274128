"""Does a community's fine-tuning end as well as one machine's, on the same number of tokens?

Four trainers take the `finetune` preset through `train`, or through a live swarm on loopback. The baseline is plain
peft, which reads the same token files. For conversations, perplexity is that of the assistant's turns.
Run it on one core (taskset), so that CPU seconds compare.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

from benchmarks.alone import CPU, KEY, found, variant_of
from benchmarks.common import print_header, print_row
from benchmarks.quality.plain_peft import PlainPeft
from dipaco.data.batches import open_batches
from dipaco.data.conversation import Conversation
from dipaco.data.sources import Sources
from dipaco.data.survey import Survey
from dipaco.run.events import silent
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from dipaco.storage.logs import load_logs
from dipaco.training.lock_step import LockStep
from dipaco.workflows.load_model import held_out, open_model
from tests.support.processes import Swarm, digests_of, run, run_folder_of

TRAINERS = 4
SCORED_CHARACTERS = 1200  # of a document
BITS = (16, 16, 8, 4)  # of the swarm's volunteers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", nargs="+", required=True, help="training files")
    parser.add_argument("--general", nargs="+", required=True, help="files of general text, to see what is forgotten")
    parser.add_argument("--tokens", type=int, default=98_304, help="of all trainers together")
    parser.add_argument("--documents", type=int, default=32, help="held-out ones to score, and half as many general")
    parser.add_argument(
        "--arms", nargs="+", choices=["start", "train", "peft", "swarm"], default=["start", "train", "peft"]
    )
    parser.add_argument("--peft-rates", nargs="+", type=float, help="(default: the preset's)")
    parser.add_argument("--config", default="finetune", help="another preset trains every weight")
    parser.add_argument("--set", action="append", default=[], help="change a setting of the run")
    arguments = parser.parse_args()
    settings = [
        f"model.init_from={arguments.model}",
        "model.experts=[1]",
        "model.context=512",
        "data.max_documents=1000",
    ]
    settings += [f"training.tokens_per_path={arguments.tokens}", f"training.trainers_per_path={TRAINERS}"]
    settings += ["training.round_seconds=240"]  # the preset's is for a graphics card
    config = load_config(arguments.config, [*settings, *arguments.set])
    with tempfile.TemporaryDirectory() as name:
        start = RunFolder.open(found(Path(name) / "run", config, arguments.data))
        general = documents_in(arguments.general, arguments.documents // 2)
        texts = held_out(start, "validation")[: arguments.documents]
        print_header("Arm", "Tokens", "Perplexity", "On general text", "Tokens a CPU second")
        for label, model, tokens, seconds in arms(start, arguments):
            scores = (f"{perplexity(model, each):.3f}" for each in (texts, general))
            print_row(label, f"{tokens:,}", *scores, f"{tokens / seconds:.1f}" if seconds else "")


def arms(start, arguments):
    """Yields each arm's name and model, with its tokens and CPU seconds. Those include loading the model."""
    config = start.config
    if "start" in arguments.arms:
        yield "The start", open_model(start, CPU), 0, 0
    if "train" in arguments.arms:
        folder, began = variant_of(start.path, "trained", config), time.process_time()
        LockStep(folder, KEY, CPU, silent).run()
        seconds = time.process_time() - began
        yield "`train`", open_model(folder, CPU), tokens_merged(folder), seconds
    for rate in (arguments.peft_rates or [config.training.learning_rate]) if "peft" in arguments.arms else ():
        began = time.process_time()
        model = with_plain_peft(start, arguments.model, rate, arguments.tokens)
        yield f"Plain peft at {rate:g}", model, arguments.tokens, time.process_time() - began
    if "swarm" in arguments.arms:
        folder = in_a_swarm(start.path, [((), {"DIPACO_BASE_BITS": str(bits)}) for bits in BITS])
        yield "A live swarm", open_model(folder, CPU), tokens_merged(folder), 0


def with_plain_peft(folder, source, rate, tokens):
    """Train the baseline on a run's token files, and return it as that run's model."""
    plain = PlainPeft(source, folder.config, rate, tokens // folder.config.step_tokens)
    plain.train(open_batches(folder, 0, "train"))
    model = open_model(folder, CPU)
    plain.copy_to(model.model)
    return replace(model, load_path=lambda _: None)


def in_a_swarm(path, volunteers):
    """Train a run with real processes, each with its own arguments and environment. Return the pulled result."""
    pulled = path.with_name(f"{path.name}-pulled")
    with Swarm(path.with_name(f"{path.name}-swarm"), cold=True) as swarm:
        founder, address = swarm.bootstrap(path)
        peers = []
        for words, environment in volunteers:
            with patch.dict(os.environ, environment):
                peers.append(swarm.join(f"peer{len(peers)}", address, *words))
        for peer in peers:
            peer.finish(seconds=None)
        run("pull", pulled, "--initial-peers", address)
    run("verify", pulled)
    for holder in [founder, *peers]:
        assert digests_of(run_folder_of(holder)).items() <= digests_of(pulled).items(), "holders disagree"
        assert "We shun" not in holder.output, holder.output
    return RunFolder.open(pulled)


def documents_in(files, count):
    """Evenly spaced documents."""
    documents = list(Survey(Sources(files, load_config("demo").data).parts, silent))
    return documents[:: max(1, len(documents) // count)][:count]


def perplexity(model, documents):
    score = model.score(
        [each[:SCORED_CHARACTERS] if not isinstance(each, Conversation) else each for each in documents]
    )
    return (score.assistant or score).perplexity


def tokens_merged(folder):
    first_slot = {path.modules[0] for path in folder.topology.paths}
    logs = (log for module, log in load_logs(folder).items() if module in first_slot)
    return sum(each.body.tokens for each in {each for log in logs for each in log.contributions_after(0)})


if __name__ == "__main__":
    main()
