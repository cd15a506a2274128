"""How often, and on how many sequences, trainers measure held-out loss during a run."""

from dipaco.run.config import Config

POINTS_IN_A_RUN = 100
HELD_OUT_WITHIN_ROUNDS = 16  # a trainer measures it at least so often
LEAST_SEQUENCES, MOST_SEQUENCES = 8, 32
SHARE_OF_A_ROUND = 0.01  # of its sequences
MOST_FILES = 4


def sequences_measured(config: Config) -> int:
    share = int(SHARE_OF_A_ROUND * config.training.inner_steps * config.training.batch_size)
    return min(max(share, LEAST_SEQUENCES), MOST_SEQUENCES)
