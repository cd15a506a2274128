"""What a volunteer of a benchmark does to itself: it keeps a GPU's pace, and notes what its trainer does."""

import asyncio
import json
import os
import threading
import time
from functools import partial
from itertools import count

from tests.support.hooks import beside, wrap

REAL_STEP_EVERY = 15
REAL_TOKENS = 128
FLOAT32_SLOWDOWN = 3  # probes run in float32, and a GPU's steps in 16 bits
TRAINER = "dipaco.training.trainer.Trainer"
CALLS = {
    "training": ["dipaco.model.inner.InnerLoop.step"],
    "batches": ["dipaco.data.batches.Batches.take"],
    "copying out": [f"{TRAINER}.take_unsent"],
    "applying": [f"{TRAINER}.apply", f"{TRAINER}.start_over"],
    "saving": [f"{TRAINER}.snapshot"],
    "probing": [f"{TRAINER}.gains"],
    "changing path": [f"{TRAINER}.enter"],
}


def keep_pace(step_seconds, batch_size):
    """The device's work is mostly a sleep, so that the processor is as free for the rest as beside a GPU.

    Some steps do train, on a few sequences, so changes are real and probes judge them. If one overruns its time, the
    next are shorter, so a round is as long as on the GPU.
    """
    numbers, losses, overrun = count(), [0.0], [0.0]
    os.environ["TORCHDYNAMO_DISABLE"] = "1"

    def step(call, inner, sequences, rate):
        ends = time.monotonic() + step_seconds - overrun[0]
        if next(numbers) % REAL_STEP_EVERY == 0:
            losses[0] = call.func(inner, sequences[: REAL_TOKENS // (sequences.shape[1] - 1)], rate)
        overrun[0] = max(0, time.monotonic() - ends)
        time.sleep(max(0, ends - time.monotonic()))
        return losses[0]

    def forward(call, _, sequences):
        ends = time.monotonic() + FLOAT32_SLOWDOWN * step_seconds * len(sequences) / (3 * batch_size)
        result = call()
        time.sleep(max(0, ends - time.monotonic()))
        return result

    wrap("dipaco.model.inner.InnerLoop.step", step)
    wrap("dipaco.model.path.PathModel.losses", forward)


def pace_every_step(step_seconds):
    """Every step trains, and waits out the rest of its time, so it is as long on a busy machine as on an idle one.

    The trainer's thread is free meanwhile. So a few long steps hold up a probe no more than a real run's many do.
    """

    async def step(call, _):
        await asyncio.gather(call(), asyncio.sleep(step_seconds))

    wrap("dipaco.peer.path_worker.PathWorker.step", step)


def note_calls(home):
    """Each call on the trainer's thread becomes a line of NAME.calls: its kind, start, end and processor time."""
    journal, inside = beside(home, "calls").open("a", buffering=1), threading.local()

    def note(kind, call, *_):
        if getattr(inside, "call", False) or not threading.current_thread().name.startswith("trainer"):
            return call()
        inside.call, started, used = True, time.monotonic(), time.thread_time()
        try:
            return call()
        finally:
            inside.call = False
            journal.write(json.dumps([kind, started, time.monotonic(), time.thread_time() - used]) + "\n")

    for kind, names in CALLS.items():
        for name in names:
            wrap(name, partial(note, kind))


def send_modules_together():
    wrap("dipaco.averaging.contributor.Contributor.shorten", lambda *_: None)


def calls_of(process):
    whole_lines = beside(process.home, "calls").read_text().split("\n")[:-1]
    return [json.loads(line) for line in whole_lines]
