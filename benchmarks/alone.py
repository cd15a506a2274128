"""What the benchmarks share that make and train runs in their own process."""

import multiprocessing
import os
import shutil
from contextlib import contextmanager

import torch

from dipaco.data.sources import Sources
from dipaco.run.events import silent
from dipaco.run.folder import RunFolder
from dipaco.run.keys import Key
from dipaco.run.policy import Amendment
from dipaco.run.signed import sign
from dipaco.workflows.init import create_run
from dipaco.workflows.load_model import held_out, open_model

CPU = torch.device("cpu")
KEY = Key(bytes(32))
ONE_PATH = ["model.experts=[1]", "seed_model.steps=0"]  # from random weights


def found(path, config, data):
    return create_run(path, config, Sources(data, config.data), KEY, CPU, silent).folder.path


def variant_of(path, name, config):
    """The same data and seed model, to be trained with other settings."""
    start = RunFolder.open(path)
    folder = RunFolder(path.with_name(name), sign(KEY, start.manifest.model_copy(update={"config": config})))
    for blob in start.files:
        folder.store.copy_from(start.store, blob)
    return folder


@contextmanager
def scratch_variant(path, name, config):
    shutil.rmtree(path.with_name(name), ignore_errors=True)
    yield variant_of(path, name, config)
    shutil.rmtree(path.with_name(name))


def revised(folder, revision):
    folder.amend([sign(KEY, Amendment(run=folder.id, term=0, revisions=(revision,)))])
    return folder.moved_on()


def perplexity_of(folder):
    return open_model(folder, CPU).score(held_out(folder, "validation"), silent).perplexity


@contextmanager
def a_worker_on_each_core(most=None):
    context = multiprocessing.get_context("spawn")  # torch's threads don't survive a fork
    free, cores = context.SimpleQueue(), sorted(os.sched_getaffinity(0))[:most]
    for core in cores:
        free.put(core)
    with context.Pool(len(cores), _take_a_core, [free]) as pool:
        yield pool


def _take_a_core(free):
    os.sched_setaffinity(0, [free.get()])
