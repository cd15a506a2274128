"""Route a prompt, and continue it with plain transformers: python examples/load_a_path.py RUN PROMPT"""

import sys

from dipaco import api

folder, prompt = sys.argv[1:]
run = api.Run(folder)
(path,) = run.route([prompt])
model, tokenizer = run.load_path(path)
inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
written = model.generate(**inputs, max_new_tokens=20, do_sample=False)
print(f"Path {path}: {tokenizer.decode(written[0])!r}")
