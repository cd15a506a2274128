"""Chooses the settings that `training.auto` lists, from the model and the amount of text.

docs/design/choices.md has the trials behind the rates. The rest keeps a short run's rounds many, and a long
run's affordable.
"""

import math

from dipaco.run.config import LEAST_ROUND_SEQUENCES, Config, TrainingConfig
from dipaco.run.footprint import flops_per_token
from dipaco.run.usual_volunteer import COMFORTABLE_SHARE, COPIES_A_ROUND, HOME_UPLOAD_MBIT, USUAL_GPU_TFLOPS

MOST_EPOCHS = 3  # over a million tokens or fewer, and one less for each factor of ten
MOST_TOKENS = 1_000_000_000
TOKENS_WITH_LOCAL_TEXT = 10_000_000  # the public sample says nothing of how much the volunteers have
MOST_STEP_TOKENS = 32_768
PLANNED_CROWD = 4  # so many volunteers divide even a short run between them
LEAST_INNER_STEPS, MOST_INNER_STEPS = 4, 32
WARMUP_SHARE, MOST_WARMUP_STEPS = 0.05, 100
RATE_AT_WIDTH = (1e-3, 576)
RATE_POWER = 0.8  # of the width, by which the rate falls
LONGEST_ROUND_SECONDS = 900
LEAST_ROUND_SECONDS = 60
BITS_PER_PARAMETER = 5  # of a merged update, rounded up; a contribution has fewer
LINK_SECONDS_PER_PARAMETER = COPIES_A_ROUND * BITS_PER_PARAMETER / (1e6 * COMFORTABLE_SHARE * HOME_UPLOAD_MBIT)


def with_auto_settings(config: Config, corpus_tokens: float) -> Config:
    """Return the config with those settings chosen, and so with `training.auto` gone from it."""
    model, auto, values = config.model, config.training.auto, config.training.model_dump()

    if not auto:
        return config

    def choose(name: str, value: float) -> int:
        values[name] = value if name in auto else values[name]
        return int(values[name])

    tokens = choose("tokens_per_path", max(model.context, _length(config, corpus_tokens) // model.path_count))
    sequences = _power_of_two(min(MOST_STEP_TOKENS, math.sqrt(tokens)) / model.context)
    step_tokens = model.context * choose("batch_size", sequences)
    steps = max(1, tokens // step_tokens)
    choose("tokens_per_path", steps * step_tokens)
    step_seconds = step_tokens * flops_per_token(config, recompute=True) / (1e12 * USUAL_GPU_TFLOPS)
    for_a_crowd = max(LEAST_INNER_STEPS, steps // (config.training.least_rounds * PLANNED_CROWD))
    affordable = max(LEAST_ROUND_SECONDS, LINK_SECONDS_PER_PARAMETER * model.trainable_parameters)
    longest = max(MOST_INNER_STEPS, affordable / step_seconds), LONGEST_ROUND_SECONDS / step_seconds
    probed = math.ceil(LEAST_ROUND_SEQUENCES / values["batch_size"])
    inner_steps = choose("inner_steps", min(for_a_crowd, max(LEAST_INNER_STEPS, probed, int(min(longest)))))
    choose("round_seconds", float(math.ceil(min(86_400, max(affordable, inner_steps * step_seconds)))))
    choose("warmup_steps", min(MOST_WARMUP_STEPS, int(WARMUP_SHARE * steps)))
    choose("learning_rate", fine_tuning_rate(model.width))
    return config.model_copy(update={"training": TrainingConfig.model_validate(values | {"auto": ()})})


def fine_tuning_rate(width: int, factor: float = 1) -> float:
    """Return the peak inner rate for adapters on a model of that width, times `factor`."""
    rate, narrowest = RATE_AT_WIDTH
    return float(f"{factor * rate * min(1, narrowest / width) ** RATE_POWER:.2g}")


def usual_epochs(corpus_tokens: float) -> float:
    return min(MOST_EPOCHS, max(1, MOST_EPOCHS - math.log10(max(1, corpus_tokens) / 1e6)))


def longer_rounds(config: Config, tokens_per_path: int) -> dict[str, float]:
    """Return the round's settings that are too short for a run that has grown to this length."""
    names = "inner_steps", "round_seconds"
    training = config.training.model_copy(update={"tokens_per_path": tokens_per_path, "auto": names})
    chosen = with_auto_settings(config.model_copy(update={"training": training}), 0).training
    return {name: getattr(chosen, name) for name in names if getattr(chosen, name) > getattr(training, name)}


def _length(config: Config, corpus_tokens: float) -> int:
    if config.data.allow_local:
        return TOKENS_WITH_LOCAL_TEXT
    return int(min(MOST_TOKENS, (config.data.max_epochs or usual_epochs(corpus_tokens)) * corpus_tokens))


def _power_of_two(number: float) -> int:
    return 1 << max(0, round(math.log2(number)))
