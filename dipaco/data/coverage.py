"""How much of a text survives a tokenizer. One made for another script drops it, or makes it unknown tokens."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from dipaco.data.tokenizer import Tokenizer
from dipaco.run.errors import DipacoError

MOST_LOST = 0.05  # of the characters
CHECKED_CHARACTERS = 250_000
CHECKED_DOCUMENTS = 500


def refuse_if_lossy(tokenizer: Tokenizer, texts: Sequence[str], remedy: str) -> None:
    """By the middles of some documents from across `texts`."""
    some = texts[:: len(texts) // CHECKED_DOCUMENTS + 1]
    each = CHECKED_CHARACTERS // max(1, len(some))
    some = [text[max(0, len(text) - each) // 2 :][:each] for text in some]
    documents = [document.tolist() for document in tokenizer.encode(some)]
    lost = total = 0
    for text, document in zip(some, documents, strict=True):
        characters = _characters(text)
        total += characters.total()
        lost += (characters - _characters(tokenizer.decode(document, markers=True))).total()
    if lost > MOST_LOST * total:
        unknown = tokenizer.unknown
        count = sum(document.count(unknown) for document in documents)
        also = f", and {count / sum(map(len, documents)):.0%} of its tokens are the unknown one" if count else ""
        raise DipacoError(f"The tokenizer loses {lost / total:.0%} of this text's characters{also}. {remedy}")


def _characters(text: str) -> Counter[str]:
    """Spaces, case and compatibility forms don't count: sound tokenizers change those."""
    return Counter("".join(unicodedata.normalize("NFKD", text).casefold().split()))
