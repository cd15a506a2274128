"""What might beat DiLoCo? One seed and the preset's rates for each idea, on validation. The same command resumes."""

import argparse
from pathlib import Path

from benchmarks.alone import a_worker_on_each_core
from benchmarks.common import print_header, print_row
from benchmarks.quality.arms import arms_for
from benchmarks.quality.trial import Laboratory, Trial
from dipaco.run.presets import load_config
from dipaco.run.schema import hash_of

LATE = "growth.at=[0.8]"
# Title: the settings that `init` needs, those of training, and the share of the run at which it is resharded.
IDEAS = {
    4: {
        "2x2 from the start": ([], [], None),
        "2x2, split at 50%": ([], ["growth.at=[0.5]"], None),
        "2x2, split at 65%": ([], ["growth.at=[0.65]"], None),
        "2x2, split at 80%": ([], [LATE], None),
        "2x2 from the start, resharded at 50%": ([], [], 0.5),
        "2x2 from the start, overlap 2": (["router.overlap=2"], [], None),
        "2x2 from the start, a quarter mixed": (["router.mix=0.25"], [], None),
        "2x2 with private embedding and head, split at 80%": (["model.embedding=private"], [LATE], None),
        "1x4, split at 80%": (["model.experts=[1,4]"], [LATE], None),
    },
    16: {"4x4, split at 65%": (["model.experts=[4,4]"], ["growth.at=[0.65]"], None)},
}
# For one peer, DiLoCo is a dense model with an outer step. Title: the same settings, with the paths between them.
ALONE = {
    "DiLoCo": (["model.experts=[1]"], 1, []),
    "2x2 from the start": ([], 4, []),
    "2x2, split at 80%": ([], 4, [LATE]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--out", type=Path, default=Path("quality/ideas"))
    parser.add_argument("--config", default="tiny")
    parser.add_argument("--tokens", type=int, default=409_600, help="for each peer")
    arguments = parser.parse_args()
    settings = (f"training.tokens_per_path={arguments.tokens}", "seed_model.steps=200", "data.held_out_documents=200")
    settings += ("data.sample_mb=8",)
    laboratory = Laboratory(arguments.out, arguments.config, tuple(arguments.data), (), "cpu", reroute_on="validation")
    rows = {}
    for peers, ideas in IDEAS.items():
        diloco = arms_for(peers, load_config(arguments.config, settings))["diloco"]
        baselines = {"DiLoCo": (diloco.shape, diloco.training, None)}
        if peers == min(IDEAS):
            baselines["DiLoCo, outer momentum 0.5"] = (diloco.shape, [*diloco.training, "outer.momentum=0.5"], None)
        for title, (shape, training, reshard_at) in (baselines | ideas).items():
            name = hash_of(arguments.config, *arguments.data, *settings, *shape, *training, reshard_at)[:12]
            rows[peers, title] = Trial(name, (*settings, *shape), tuple(training), reshard_at)
    for title, (shape, paths, training) in ALONE.items():
        training = (*training, f"training.tokens_per_path={arguments.tokens // paths}")
        name = hash_of(arguments.config, *arguments.data, *settings, *shape, *training, "alone")[:12]
        rows[1, title] = Trial(name, (*settings, *shape), training, one_peer=True)
    by_shape = {}  # those with one shape share a start, which only one may make
    for trial in (each for each in rows.values() if not laboratory.result(each)):
        by_shape.setdefault(trial.shape, []).append(trial)
    with a_worker_on_each_core() as pool:
        pool.starmap(run_each, [(laboratory, trials) for trials in by_shape.values()], chunksize=1)
    print_header("Idea", "Peers", "Perplexity", "Against DiLoCo", "Re-routed", "Against DiLoCo")
    for (peers, title), trial in rows.items():
        result, baseline = laboratory.result(trial), laboratory.result(rows[peers, "DiLoCo"])["validation"]
        scores = [result.get(name, {}).get("perplexity") for name in ("validation", "rerouted")]
        cells = [(f"{each:.2f}", f"{each / baseline['perplexity'] - 1:+.1%}") if each else ("", "") for each in scores]
        print_row(title, peers, *cells[0], *cells[1])


def run_each(laboratory, trials):
    for trial in trials:
        laboratory.run(trial)


if __name__ == "__main__":
    main()
