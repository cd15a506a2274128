"""Does a path write as fast as under plain transformers? `chat`, `serve` and `generate` of transformers take turns.

All are on one thread and timed by CPU time, from the prompt's text to the reply's. That of `serve` includes HTTP, with
a streamed reply, and not the client. Exits non-zero if ours is over 10% slower.

With adapters, plain transformers holds them as peft does, beside a base in its own dtype. The path's export, which
has them merged in, is timed too.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import torch
from transformers import AutoModelForCausalLM

from benchmarks.alone import found
from benchmarks.common import print_header, print_row, text_for
from dipaco import api
from dipaco.model.adapters import with_adapters

PROMPT = "def read_settings(path):\n    '''Return the settings in a file, or the defaults if there is none.'''\n"
TOP_K = 40
NO_END = {"eos_token_id": None}
LEAST_RATIO = 0.9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a model to start from (default: none, so the preset's own)")
    parser.add_argument("--config", default="demo", help="the preset; `finetune` has adapters")
    parser.add_argument("--set", action="append", default=[], help="change a setting of the run")
    parser.add_argument("--data", nargs="+", help="text for `init` (default: the source of this Python)")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--turns", type=int, default=10)
    arguments = parser.parse_args()
    start = [f"model.init_from={arguments.model}", "model.experts=[1]"] if arguments.model else ["seed_model.steps=1"]
    config = api.load_config(arguments.config, [*start, "data.max_documents=200", *arguments.set])
    with tempfile.TemporaryDirectory() as name:
        run = api.Run(found(Path(name) / "run", config, text_for(arguments, Path(name))), "cpu")
        with run.serve(port=0, milestone=0) as url:
            writers = {**plain_writers(run, arguments.tokens), **our_writers(run, url, arguments.tokens)}
            torch.set_num_threads(1)
            speeds = timed(writers, arguments.turns)
    print_header("", "Tokens a CPU second", "Ratio")
    for name, speed in speeds.items():
        print_row(name, f"{speed:.1f}", f"{speed / speeds['transformers']:.2f}")
    if min(speeds["chat"], speeds["serve"]) < LEAST_RATIO * speeds["transformers"]:
        sys.exit("Ours is over 10% slower.")


def plain_writers(run, tokens):
    exported, tokenizer = run.load_path(run.route([PROMPT])[0], milestone=0)

    def writer(model):
        def write(_):
            given = tokenizer(PROMPT, return_tensors="pt")
            written = model.generate(**given, max_new_tokens=tokens, do_sample=True, top_k=TOP_K, **NO_END)
            tokenizer.decode(new := written[0, given.input_ids.shape[1] :])
            return len(new), 0

        return write

    if not (rank := run.config.model.adapter_rank):
        return {"transformers": writer(exported)}
    with_adapters(adapted := AutoModelForCausalLM.from_pretrained(run.config.model.init_from), rank)
    return {"transformers": writer(adapted.eval()), "the export": writer(exported)}


def our_writers(run, url, tokens):
    """Each returns how many tokens it wrote, and the CPU seconds that aren't its own."""
    chat = run.chat(tokens=tokens, sampling=api.Sampling(top_k=TOP_K), raw=True, milestone=0)
    opener = build_opener(ProxyHandler({}))

    def by_chat(_):
        chat.clear()
        (reply := chat.send(PROMPT)).read()
        return reply.tokens, 0

    def by_serve(turn):
        began, streamed = time.thread_time(), {"stream": True, "stream_options": {"include_usage": True}}
        asked = {"model": "run", "prompt": PROMPT, "max_tokens": tokens, "top_k": TOP_K, "seed": turn, **streamed}
        with opener.open(f"{url}/completions", json.dumps(asked).encode()) as response:
            *_, usage, _ = filter(bytes.strip, response)
        return json.loads(usage.removeprefix(b"data:"))["usage"]["completion_tokens"], time.thread_time() - began

    return {"chat": by_chat, "serve": by_serve}


def timed(writers, turns):
    """Returns each one's tokens a CPU second, after a first turn that loads the path."""
    tokens, seconds = Counter(), Counter()
    for turn in range(turns + 1):
        for name, write in writers.items():
            began = time.process_time()
            written, of_the_client = write(turn)
            seconds[name] += (time.process_time() - began - of_the_client) * (turn > 0)
            tokens[name] += written * (turn > 0)
    return {name: tokens[name] / seconds[name] for name in writers}


if __name__ == "__main__":
    main()
