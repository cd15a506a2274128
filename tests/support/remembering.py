"""Most tests make a run of the same text, and two thirds of that is the tokenizers library doing the same work."""

from contextlib import contextmanager
from functools import lru_cache
from unittest.mock import patch

from dipaco.data.tokenizer import Tokenizer

TOKENIZERS = 8


@contextmanager
def remembering_tokenizers():
    """Train each tokenizer once in this process, and have it encode each plain text once."""
    true_train, true_encode = Tokenizer.train, Tokenizer.encode

    @lru_cache(maxsize=TOKENIZERS)
    def trained(*arguments, **keywords):
        return true_train(*arguments, **keywords)

    @lru_cache(maxsize=TOKENIZERS)
    def encoded_by(content, markers):
        return {}

    def train(documents, *arguments, **keywords):
        first = trained(tuple(documents), *arguments, **keywords)
        return Tokenizer(first.content, first.end_of_document, first.markers)

    def encode(tokenizer, documents):
        markers = tokenizer.markers
        if (markers and markers.routes_chats) or any(type(each) is not str for each in documents):
            return true_encode(tokenizer, documents)
        known = encoded_by(tokenizer.content, markers and markers.encode())
        new = [each for each in documents if each not in known]
        known.update(zip(new, true_encode(tokenizer, new), strict=True))
        return [known[each].copy() for each in documents]

    with patch.object(Tokenizer, "train", staticmethod(train)), patch.object(Tokenizer, "encode", encode):
        yield
