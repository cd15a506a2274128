"""`config`: checks settings, estimates what they cost and how long they take, and writes a starter file."""

import json
from argparse import Namespace
from collections import defaultdict
from functools import reduce
from pathlib import Path

from dipaco.cli.screens.words import count, duration, plural, size
from dipaco.cli.terminal import command_line, stderr
from dipaco.data.sizing import follows_corpus, sized_for_tokens
from dipaco.peer.resources import Costs, draft_of
from dipaco.run.auto_shape import describe_plan
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.files import write_once
from dipaco.run.presets import AUTO, PRESETS, load_config, setting_names
from dipaco.run.topology import Topology, build_topology
from dipaco.run.usual_volunteer import USUAL_GPU_GB
from dipaco.workflows.forecast import Crowd, Forecast

STARTER = {
    "model.experts": 'Experts in each level: [2, 2] is four paths, [1] is plain DiLoCo. With "auto", it chooses.',
    "model.blocks": "The size of one path, which is what each volunteer must fit.",
    "model.width": "A multiple of twice the heads.",
    "model.heads": "",
    "model.mlp_width": "",
    "model.context": "Tokens in the longest sequence.",
    "model.vocabulary": "Size of the tokenizer that `init` trains.",
    "model.init_from": "A folder or a model on the hub to start from. It brings its own sizes and tokenizer.",
    "data.text_field": "The field or column that holds the text, if `init` can't tell.",
    "data.max_epochs": "`init` shortens the run to so many passes over the text, unless you set only its length.",
    "growth.at": "Train one path until this share of the run. It helps when peers are few.",
    "training.tokens_per_path": "The run's length. About 20 for each parameter of a path is usual.",
    "training.batch_size": "Sequences in a step. A small card accumulates it over several passes.",
    "training.learning_rate": "The peak rate of the inner steps.",
    "training.inner_steps": "Steps between two merges. More of them mean less traffic.",
    "training.round_seconds": "When a slower volunteer sends what it has. Keep it near the time of those steps.",
    "swarm.access": '"ticket" admits whoever has the printed line, "invited" only guests, and "open" anyone.',
}
USUAL_VOLUNTEERS = 4  # for a run that chooses its shape
_SAMPLES = {"model.init_from": "HuggingFaceTB/SmolLM2-135M", "data.text_field": "text"}


def config_command(arguments: Namespace) -> None:
    config = load_config(arguments.config, arguments.set, fetch_weights=False)
    if arguments.corpus_tokens and not follows_corpus(config):
        raise DipacoError(
            "These settings fix the run's length, so --corpus-tokens would change nothing. Leave it out, or leave out "
            "training.tokens_per_path."
        )
    if arguments.write:
        _write(arguments.write, arguments.config, config, setting_names(arguments.set))
    from dipaco.model.path import parameter_shapes  # transformers takes seconds, so bad input is refused first
    from dipaco.workflows.fitting import check_first_router

    check_first_router(config)
    config, corpus = _sized(config, arguments.corpus_tokens)
    volunteers = arguments.volunteers or (USUAL_VOLUNTEERS if config.is_shape_pending else config.model.path_count)
    shape = {"Shape": plan} if (plan := describe_plan(config)) else {}
    topology = build_topology(config, parameter_shapes(config.model))
    draft, gigabytes = draft_of(config, topology), arguments.gpu_gb or USUAL_GPU_GB
    crowd = Crowd(volunteers, gigabytes * 1e9, arguments.gpu_tflops * 1e12, arguments.upload_mbit)
    costs, forecast = Costs.of(draft), Forecast.of(draft, crowd)
    for name, value in (_facts(config, topology, costs) | shape | corpus | _estimates(config, crowd, forecast)).items():
        print(f"{name:<20}{value}")
    if costs.traffic.warning:
        stderr.print(f"warning: {costs.traffic.warning}")
    if arguments.write:
        print(f"\nWrote {arguments.write}.")
    too_large = f"The run needs {size(costs.gpu_bytes)} on a card, and so doesn't fit one of {gigabytes:g} GB."
    if not forecast.fits and arguments.gpu_gb:
        raise DipacoError(f"{too_large} {_ways_to_shrink(config)}")
    if not forecast.fits:
        print(f"\n{too_large} If your volunteers have larger cards, give --gpu-gb. {_ways_to_shrink(config)}")
        print("To make it as it is:")
    else:
        print("Edit it, then:" if arguments.write else "\nThe settings are sound. Next:")
    overrides = [] if arguments.write else [word for each in arguments.set for word in ("--set", each)]
    print(command_line("init", "DIR", "--config", arguments.write or arguments.config, *overrides, "--data", "SOURCE"))


def _sized(config: Config, tokens: float | None) -> tuple[Config, dict[str, str]]:
    """Return the settings as `init` would make them for that much text, and a row on what was assumed."""
    assumed = config.whole_tokens
    text = count(tokens) + " tokens" if tokens else f"{count(assumed)} tokens, unless you give --corpus-tokens"
    return sized_for_tokens(config, tokens or assumed), {"Assumed text": text} if follows_corpus(config) else {}


def _estimates(config: Config, crowd: Crowd, forecast: Forecast) -> dict[str, str]:
    """Return the rows that depend on who volunteers."""
    held = f"the base in {forecast.bits} bits, " if config.model.base else ""
    return {
        "Assumed volunteers": f"{crowd.volunteers:,}, each with a card of {crowd.gpu_bytes / 1e9:g} GB that sustains "
        f"{crowd.flops / 1e12:g} TFLOPS, and {crowd.upload_mbit:g} Mbit/s up",
        "Fits that card": f"yes, with {held}{forecast.fit}" if forecast.fits else "no",
        "Estimated time": f"{duration(forecast.seconds)}, at {forecast.tokens_per_second:,.0f} tokens a second each"
        + ("" if forecast.fits else ", on cards that hold it"),
        "Useful crowd": f"about {forecast.useful_volunteers:,.0f}. More make the model better, not sooner",
    }


def _ways_to_shrink(config: Config) -> str:
    if config.model.base:
        return "To need less, lower model.context or model.adapter_rank, or choose a smaller model."
    if config.model.init_from:
        return "To need less, train adapters with the preset finetune, or choose a smaller model."
    return "To need less, lower model.width, model.blocks or model.context."


def _facts(config: Config, topology: Topology, costs: Costs) -> dict[str, str]:
    """Return the rows of the table of sizes and costs."""
    model, training, traffic = config.model, config.training, costs.traffic
    whole = sum(topology.slots[slot].size for slot in topology.modules().values())
    frozen = f", beside {model.frozen_parameters:,} that are frozen" if model.frozen_parameters else ""
    tokens, shapes = config.whole_tokens, ["x".join(map(str, each)) for each in config.shapes]
    growth = [f"{shape} until {share:.0%}" for shape, share in zip(shapes, config.growth.at, strict=False)]
    rounds = -(-training.tokens_per_path // config.round_tokens)
    return {
        "Paths": "1 at first"
        if config.growth.tree
        else f"{model.path_count:,} ({', then '.join([*growth, shapes[-1]])})",
        "Parameters": f"{model.trainable_parameters:,} in a path, and {whole:,} in all "
        f"{plural(len(topology.modules()), 'module')}{frozen}",
        "Tokens": f"{count(training.tokens_per_path)} a path, {count(tokens)} in all; "
        f"{training.tokens_per_path / model.trainable_parameters:.3g} for each parameter of a path",
        "A round": f"{count(config.round_tokens)} tokens in {plural(training.inner_steps, 'step')}, "
        f"or what is done in {duration(training.round_seconds)}",
        "Length": plural(rounds, "round"),
        "Data for one epoch": f"{size(tokens * config.token_bytes)} of token files",
        "Volunteer's GPU": f"at least {size(costs.gpu_bytes)}" + (", with the base in 4 bits" if model.base else ""),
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
        value = AUTO if key == "model.experts" and config.is_shape_pending else reduce(getattr, key.split("."), config)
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
