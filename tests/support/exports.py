"""Small trained runs of each kind, for tests of the export formats."""

from dipaco import api
from tests.support.pretrained import save_source, write_openings

SHORT = ("training.batch_size=2", "training.inner_steps=2", "training.tokens_per_path=1024", "training.least_rounds=1")
ADAPTERS = ("model.adapter_rank=2", "training.learning_rate=0.01")


def trained(place, data, *changes):
    run = api.init(place / "run", api.load_config("tiny", [*SHORT, *changes]), [data], "cpu")
    run.train()
    return run


def tuned(place, documents, family, *changes, **settings):
    """A run of two paths from a random model of that family, which is in `place / "source"`."""
    source = save_source(place / "source", family, documents, **settings)
    source.half().save_pretrained(place / "source")  # so that holding it in 16 bits rounds nothing
    data = write_openings(place / "texts.jsonl", documents)
    return trained(place, data, f"model.init_from={place / 'source'}", "model.experts=[2]", *changes)
