"""`config`: checks settings, shows what they cost, and writes a starter file."""

import json
from argparse import Namespace
from collections import defaultdict
from functools import reduce
from pathlib import Path

from dipaco.cli.screens.words import count, duration, plural, size
from dipaco.cli.terminal import command_line, stderr
from dipaco.peer.resources import Costs, draft_of
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.files import write_once
from dipaco.run.presets import PRESETS, load_config, setting_names
from dipaco.run.topology import Topology, build_topology

STARTER = {
    "model.experts": "Experts in each level. A path takes one of each: [2, 2] is four paths, [1] is plain DiLoCo.",
    "model.blocks": "The size of one path, which is what each volunteer must fit.",
    "model.width": "A multiple of twice the heads.",
    "model.heads": "",
    "model.mlp_width": "",
    "model.context": "Tokens in the longest sequence.",
    "model.vocabulary": "Size of the tokenizer that `init` trains.",
    "model.init_from": "A folder or a model on the hub to start from. It brings its own sizes and tokenizer.",
    "data.text_field": "The field or column that holds the text, if `init` can't tell.",
    "data.max_epochs": "`init` shortens the run to so many passes over the text, unless you set only its length.",
    "growth.at": "Train one path until this share of the run, and split then. It helps when peers are few.",
    "training.tokens_per_path": "The run's length. About 20 for each parameter of a path is usual.",
    "training.batch_size": "Sequences in a step. A small card accumulates it over several passes.",
    "training.learning_rate": "The peak rate of the inner steps.",
    "training.inner_steps": "Steps between two merges. More of them mean less traffic.",
    "training.round_seconds": "When a slower volunteer sends what it has. Keep it near the time of those steps.",
    "swarm.access": '"ticket" admits whoever has the printed line, "invited" only guests, and "open" anyone.',
}
_SAMPLES = {"model.init_from": "HuggingFaceTB/SmolLM2-135M", "data.text_field": "text"}


def config_command(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.set)
    if arguments.write:
        _write(arguments.write, arguments.config, config, setting_names(arguments.set))
    from dipaco.model.path import parameter_shapes  # transformers takes seconds, so bad input is refused first
    from dipaco.workflows.fitting import check_first_router

    check_first_router(config)
    topology = build_topology(config, parameter_shapes(config.model))
    costs = Costs.of(draft_of(config, topology))
    for name, value in _facts(config, topology, costs).items():
        print(f"{name:<20}{value}")
    if costs.traffic.warning:
        stderr.print(f"warning: {costs.traffic.warning}")
    overrides = [] if arguments.write else [word for each in arguments.set for word in ("--set", each)]
    print(f"\nWrote {arguments.write}. Edit it, then:" if arguments.write else "\nThe settings are sound. Next:")
    print(command_line("init", "DIR", "--config", arguments.write or arguments.config, *overrides, "--data", "SOURCE"))


def _facts(config: Config, topology: Topology, costs: Costs) -> dict[str, str]:
    """Return the rows of the table of sizes and costs."""
    model, training, traffic = config.model, config.training, costs.traffic
    whole = sum(topology.slots[slot].size for slot in topology.modules().values())
    frozen = f", beside {model.frozen_parameters:,} that are frozen" if model.frozen_parameters else ""
    tokens, shapes = training.tokens_per_path * model.path_count, ["x".join(map(str, each)) for each in config.shapes]
    growth = [f"{shape} until {share:.0%}" for shape, share in zip(shapes, config.growth.at, strict=False)]
    rounds = -(-training.tokens_per_path // config.round_tokens)
    return {
        "Paths": f"{model.path_count:,} ({', then '.join([*growth, shapes[-1]])})",
        "Parameters": f"{model.trainable_parameters:,} in a path, and {whole:,} in all "
        f"{len(topology.modules()):,} modules{frozen}",
        "Tokens": f"{count(training.tokens_per_path)} a path, {count(tokens)} in all; "
        f"{training.tokens_per_path / model.trainable_parameters:.3g} for each parameter of a path",
        "A round": f"{count(config.round_tokens)} tokens in {plural(training.inner_steps, 'step')}, "
        f"or what is done in {duration(training.round_seconds)}",
        "Length": f"{plural(rounds, 'round')}: {duration(rounds * training.round_seconds)} with one volunteer a path, "
        f"at {traffic.tokens_per_second:,.0f} tokens a second",
        "Useful crowd": f"{max(1, rounds / training.least_rounds):.3g} a path. More make the model better, not sooner",
        "Data for one epoch": f"{size(tokens * config.token_bytes)} of token files",
        "Volunteer's GPU": f"at least {size(costs.gpu_bytes)}",
        "Volunteer's memory": f"{size(costs.memory_bytes['training on a GPU'])} beside a GPU, "
        f"{size(costs.memory_bytes['training on the CPU'])} without one",
        "Volunteer's disk": size(costs.disk_bytes),
        "Volunteer's link": f"{size(traffic.first_download_bytes)} at first, then {size(traffic.round_bytes)} a round "
        f"each way: {traffic.mbit:,.2f} Mbit/s",
        "Bootstrap's memory": size(costs.memory_bytes["keeping"]),
    }


def _write(file: Path, preset: str, config: Config, changed: list[str]) -> None:
    """Write a starter file, with every setting commented out but those that --set changed."""
    if preset not in PRESETS:
        raise DipacoError(f"--write starts from a preset, and not from a file. Name one of: {', '.join(PRESETS)}.")
    if file.exists():
        raise DipacoError(f"{file} exists, and is never overwritten. Choose another name.")
    sections = defaultdict[str, list[str]](list)
    for key in dict.fromkeys([*STARTER, *changed]):
        section, _, name = key.rpartition(".")
        value = reduce(getattr, key.split("."), config)
        if value is None and key not in _SAMPLES:
            continue
        line = f"{name} = {json.dumps(_SAMPLES[key] if value is None else value, ensure_ascii=False)}"
        sections[section] += [f"## {STARTER.get(key)}"] * bool(STARTER.get(key)) + [
            line if key in changed else f"# {line}"
        ]
    lines = [
        "## Settings for `dipaco-peer init --config`. Take the # off a line to change it.",
        "## `dipaco-peer config THIS-FILE` checks it and shows what it costs.",
        "## docs/reference/settings.md lists all settings.",
        f'preset = "{preset}"',
        *sections.pop("", []),
    ]
    for section, own in sections.items():
        lines += ["", f"[{section}]", *own]
    write_once(file, "\n".join([*lines, ""]).encode())
