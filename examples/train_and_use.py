"""Make a small run from your text, train it here, and use it: python examples/train_and_use.py RUN TEXT..."""

import sys

from dipaco import api

folder, *data = sys.argv[1:]
config = api.load_config("tiny", ["training.tokens_per_path=20480", "growth.at=[0.5]", "training.inner_steps=10"])
run = api.init(folder, config, data)
print(f"Before: {len(run.paths)} path, perplexity {run.evaluate().perplexity:.1f}")

run.train()
score = run.evaluate()
print(f"After: {len(run.paths)} paths, perplexity {score.perplexity:.1f}")
for each in score.paths:
    print(f"  path {each.path} got {each.documents} documents")
