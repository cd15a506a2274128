"""Does a short run improve a pretrained model? It also checks that an export straight after `init` is that model.

    python -m benchmarks.quality.warm_start --data TRAIN.jsonl.gz --held-out VALIDATION.jsonl.gz

The defaults take minutes on a CPU. The run takes the first documents of --data, so those should be mixed.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.alone import CPU, KEY, found
from benchmarks.common import print_header, print_row
from dipaco.data.sources import Sources
from dipaco.data.survey import Survey
from dipaco.run.events import silent
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from dipaco.run.pretrained import reading
from dipaco.training.lock_step import LockStep
from dipaco.workflows.export import export_path
from dipaco.workflows.load_model import open_model, open_tokenizer

SETTINGS = (
    *("data.max_documents=120", "training.batch_size=2", "training.warmup_steps=0"),
    *("training.inner_steps=6", "training.tokens_per_path=1536"),
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", nargs="+", required=True, help="training files")
    parser.add_argument("--held-out", nargs="+", required=True, help="files with other documents")
    parser.add_argument("--documents", type=int, default=16, help="how many held-out documents to score")
    parser.add_argument("--set", action="append", default=[], help="change a setting of the run")
    arguments = parser.parse_args()
    config = load_config("demo", [f"model.init_from={arguments.model}", *SETTINGS, *arguments.set])
    with tempfile.TemporaryDirectory() as name:
        folder = RunFolder.open(found(Path(name) / "run", config, arguments.data))
        texts = openings(folder, arguments.held_out, arguments.documents)
        export_path(folder, 0, Path(name) / "export")
        gap = logit_gap(arguments.model, Path(name) / "export", texts[0])
        print(f"After init, an export's logits differ from the source's by at most {gap:.1e}.\n")
        print_header("Model", "Perplexity", "Bits per byte", "Tokens scored", "CPU seconds so far")
        report("the source", folder, texts)
        LockStep(folder, KEY, CPU, silent).run()
        report(
            f"after {config.training.tokens_per_path:,} tokens on each of {config.model.path_count} paths",
            folder,
            texts,
        )


def openings(folder, files, count):
    """Evenly spaced documents, each cut to one context."""
    documents = list(Survey(Sources(files, load_config("demo").data).parts, silent))
    tokenizer = open_tokenizer(folder)
    chosen = tokenizer.encode(documents[:: max(1, len(documents) // count)][:count])
    return [tokenizer.decode(each[: folder.config.model.context].tolist()) for each in chosen]


@torch.inference_mode()
def logit_gap(source, export, text):
    tokens = AutoTokenizer.from_pretrained(export)(text, return_tensors="pt").input_ids
    with reading(source) as arguments:
        theirs = AutoModelForCausalLM.from_pretrained(**arguments, dtype=torch.float32)(tokens).logits
    return (AutoModelForCausalLM.from_pretrained(export)(tokens).logits - theirs).abs().max().item()


def report(label, folder, texts):
    score = open_model(folder, CPU).score(texts, silent)
    print_row(label, f"{score.perplexity:.2f}", f"{score.bits_per_byte:.4f}", score.tokens, round(time.process_time()))


if __name__ == "__main__":
    main()
