"""Four volunteers each have a kind of text at home. Is each better off in a swarm than alone?

The corpus's records need a `source` field. A live swarm on loopback trains with `join --data`, from a small public
sample of all four kinds. Alone, a volunteer runs plain peft on a quarter of the swarm's tokens, all of its own text.
With several paths, --tokens is that of each.
"""

import argparse
import gzip
import json
import tempfile
from pathlib import Path
from statistics import geometric_mean

from benchmarks.alone import CPU, found
from benchmarks.common import print_header, print_row
from benchmarks.quality.finetune import in_a_swarm, perplexity, tokens_merged, with_plain_peft
from dipaco.run.folder import RunFolder
from dipaco.run.presets import load_config
from dipaco.workflows.load_model import open_model

PUBLIC, HELD_OUT, OWN = 25, 24, 300  # documents of each kind


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--data", nargs="+", type=Path, required=True, help="files of JSON Lines, with gzip")
    parser.add_argument("--sources", nargs=4, default=["dictionary", "linux-docs", "novels-de", "novels-fr"])
    parser.add_argument("--tokens", type=int, default=147_456, help="of all volunteers together")
    parser.add_argument("--peft-rate", type=float, default=5e-4)
    parser.add_argument("--set", action="append", default=[], help="change a setting of the swarm's run")
    arguments = parser.parse_args()
    records = [json.loads(line) for file in arguments.data for line in gzip.decompress(file.read_bytes()).splitlines()]
    kinds = {kind: [each["text"] for each in records if each["source"] == kind] for kind in arguments.sources}
    with tempfile.TemporaryDirectory() as name:
        compare(Path(name), kinds, arguments)


def compare(scratch, kinds, arguments):
    common = [f"model.init_from={arguments.model}", "model.context=512"]
    public = written(scratch / "public.jsonl", [text for texts in kinds.values() for text in texts[:PUBLIC]])
    own = {kind: written(scratch / f"{kind}.jsonl", texts[PUBLIC + HELD_OUT :][:OWN]) for kind, texts in kinds.items()}
    settings = [*common, f"training.tokens_per_path={arguments.tokens}", "data.allow_local=true", *arguments.set]
    start = RunFolder.open(found(scratch / "run", load_config("finetune", settings), [public]))

    def scores(model):
        return {kind: perplexity(model, texts[PUBLIC:][:HELD_OUT]) for kind, texts in kinds.items()}

    before = scores(open_model(start, CPU))
    result = in_a_swarm(start.path, [(("--data", file), {}) for file in own.values()])
    together, each = scores(open_model(result, CPU)), tokens_merged(result) // len(kinds)
    print(f"The swarm merged {len(kinds) * each:,} tokens. Perplexity, on the others' text as a geometric mean:\n")
    print_header("Volunteer", "Own: start", "alone", "swarm", "swarm / alone", "Others': start", "alone", "swarm")
    for kind, file in own.items():
        config = load_config("finetune", [*common, f"training.tokens_per_path={each}"])
        folder = RunFolder.open(found(scratch / kind, config, [file]))
        table = before, scores(with_plain_peft(folder, arguments.model, arguments.peft_rate, each)), together
        others = [geometric_mean(score for other, score in row.items() if other != kind) for row in table]
        ratio = f"{together[kind] / table[1][kind]:.3f}"
        print_row(kind, *(f"{row[kind]:.1f}" for row in table), ratio, *(f"{score:.1f}" for score in others))


def written(file, texts):
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(file)


if __name__ == "__main__":
    main()
