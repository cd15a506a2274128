"""How long a real volunteer waits for data, behind a home connection. `large_corpus` runs this."""

import asyncio
import json
import os
import shutil
import time
from collections import Counter
from functools import partial

from benchmarks.common import print_header, print_row
from dipaco.run.files import write_atomically
from tests.support.hooks import STEP, beside, wrap
from tests.support.processes import Swarm

LINK_BITS_A_SECOND = 20e6
LINK_DELAY_SECONDS = 0.1  # for each file
CASES = {"Changes path every two rounds": False, "Stays on its path": True}


def shares_of_waiting(run, seconds):
    columns = ["Files at its first step", "Seconds for them", "Steps", "Files fetched", "Stalled", "Reading", "Waiting"]
    print_header("The volunteer", *columns)
    for case, stays in CASES.items():
        with Swarm(run.with_name(case)) as swarm:
            served = shutil.copytree(run, swarm.folder / "run", copy_function=os.link)
            _, address = swarm.bootstrap(served, "--keep-gb", 0)
            hook = partial(watch, swarm.folder / "volunteer", stays)
            volunteer = swarm.node("volunteer", "join", "--initial-peers", address, "--keep-gb", 0, prepare=hook)
            volunteer.wait_for("Now training")
            time.sleep(seconds)
            ended, seen = time.time(), Counter(json.loads(beside(volunteer.home, "waits").read_text()))
        stalled = (seen["stalled"] + max(0, ended - seen["last step"] - 1)) / (ended - seen["first step"])
        reading = seen["reading"] / (ended - seen["first step"])
        start = [seen["files at first step"], f"{seen['first step'] - seen['first asked']:.1f}"]
        print_row(
            case,
            *start,
            seen["steps"],
            seen["files"],
            *(f"{each:.2%}" for each in (stalled, reading, stalled + reading)),
        )
        yield stalled + reading


def watch(home, stays):
    """Runs in the volunteer, which is *stalled* while it says that it fetches data, and *reading* for each batch."""
    seen, link, doing = Counter(), asyncio.Lock(), ["", 0.0]

    async def fetch(call, fetcher, blob, *_):
        if not fetcher._folder.store.has(blob):
            async with link:
                await asyncio.sleep(LINK_DELAY_SECONDS + 8 * blob.size / LINK_BITS_A_SECOND)
        await call()
        seen["files"] += "first asked" in seen and blob in fetcher._folder.index.files()

    def reading(call, *_):
        started, result = time.time(), call()
        seen.setdefault("first asked", started)
        seen["reading"] += (time.time() - started) * bool(seen["steps"])
        return result

    def show(call, _, activity):
        if seen["steps"] and " data for path" in doing[0]:
            seen["stalled"] += time.time() - doing[1]
        doing[:] = activity, time.time()
        call()

    def step(call, *_):
        seen.setdefault("first step", time.time())
        seen.setdefault("files at first step", seen["files"])
        loss = call()
        seen["steps"], seen["last step"] = seen["steps"] + 1, time.time()
        write_atomically(beside(home, "waits"), json.dumps(dict(seen)).encode())
        return loss

    wrap("dipaco.peer.fetcher.BlobFetcher.fetch", fetch)
    wrap("dipaco.peer.prefetcher.Prefetcher.is_ready", reading)
    wrap("dipaco.data.batches.Batches.take", reading)
    wrap("dipaco.peer.volunteer.Volunteer._show", show)
    wrap(STEP, step)
    if stays:
        wrap("dipaco.peer.path_worker.PathWorker.stayed_enough", lambda *_: False)
