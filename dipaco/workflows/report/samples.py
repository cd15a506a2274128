"""Has the starting model and the result write from the same prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dipaco.data.conversation import Conversation
from dipaco.data.tokenizer import Tokenizer
from dipaco.model.sampling import Diverged, Sampling
from dipaco.routing.routed_model import RoutedModel
from dipaco.routing.scoring import openings
from dipaco.run.errors import DipacoError
from dipaco.run.events import Progress
from dipaco.workflows.generate import continue_text

PROMPTS_CHOSEN = 4
MAX_PROMPTS = 20
MAX_PROMPT_CHARACTERS = 1000
TEXT_TOKENS, ANSWER_TOKENS = 60, 150
TEMPERATURE = 0.7


@dataclass(frozen=True)
class Sample:
    prompt: str
    is_question: bool  # a user's turn, and not a text to continue
    paths: list[str]  # that wrote `after`, in turn
    before: str | None  # None if the model has diverged
    after: str | None


def check_prompts(prompts: Sequence[str]) -> None:
    if isinstance(prompts, str):
        raise DipacoError("`report` takes a list of prompts, and got one string. Put it in a list.")
    if len(prompts) > MAX_PROMPTS:
        raise DipacoError(f"A report has room for {MAX_PROMPTS} prompts, and got {len(prompts):,}. Give fewer.")
    if not all(map(_fits, prompts)):
        raise DipacoError(f"A prompt is empty, or over the limit of {MAX_PROMPT_CHARACTERS:,} characters. Change it.")


def _fits(prompt: str) -> bool:
    return bool(prompt.strip()) and len(prompt) <= MAX_PROMPT_CHARACTERS


def held_out_prompts(tokenizer: Tokenizer, documents_by_path: Sequence[Sequence[str]]) -> list[tuple[str, bool]]:
    """Return the openings of a few documents, from the largest paths in turn, and whether each is a question."""
    offers = [_openings(tokenizer, texts) for texts in sorted(documents_by_path, key=len, reverse=True) if texts]
    found = (next(offer, None) for _ in range(PROMPTS_CHOSEN) for offer in offers[:PROMPTS_CHOSEN])
    return list(dict.fromkeys(filter(None, found)))[:PROMPTS_CHOSEN]


def _openings(tokenizer: Tokenizer, texts: Sequence[str]) -> Iterator[tuple[str, bool]]:
    for text in texts:
        if isinstance(text, Conversation):
            prompt = next((turn["content"] for turn in text.turns if turn["role"] == "user"), "")
        else:
            prompt = tokenizer.decode(openings(tokenizer.encode([text]))[0].tolist()).rstrip("\ufffd")
        if _fits(prompt):
            yield prompt, isinstance(text, Conversation)


def write_samples(model: RoutedModel, prompts: Sequence[tuple[str, bool]], progress: Progress) -> list[Sample]:
    start, samples = replace(model, load_path=lambda _: model.load_path(None)), list[Sample]()
    for prompt, is_question in prompts:
        progress("Writing samples", len(samples), len(prompts))
        sampling = Sampling(TEMPERATURE, seed=len(samples))  # with one seed, a weak model's samples are all alike
        (before, _), (after, paths) = (_written(each, prompt, is_question, sampling) for each in (start, model))
        samples.append(Sample(prompt, is_question, [model.path_names[path] for path in paths], before, after))
    if prompts:
        progress("Writing samples", len(prompts), len(prompts))
    return samples


def _written(model: RoutedModel, prompt: str, is_question: bool, sampling: Sampling) -> tuple[str | None, list[int]]:
    tokens = ANSWER_TOKENS if is_question else TEXT_TOKENS
    continuation = continue_text(model, prompt, tokens, sampling, chat=is_question)
    try:
        return "".join(continuation.pieces), continuation.paths
    except Diverged:  # the rest of the report shows how
        return None, continuation.paths
