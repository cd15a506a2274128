"""Finds the words that are typical of each path's documents."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

WORDS_SHOWN = 12
LEAST_DOCUMENTS = 3  # a rarer word is typical of nothing, and may be somebody's name
READ_CHARACTERS = 4000  # of each document
_UNSPACED = "\u3040-\u30ff\u4e00-\u9fff"  # Chinese and Japanese, in which two characters stand for a word
_MARKS = "\u0300-\u036f\u0900-\u0963\u0971-\u0dff"  # accents and Indic vowels, which `re` doesn't take for letters
_WORD = re.compile(rf"(?:[^\W\d_{_UNSPACED}]|[{_MARKS}])+")
_PAIR = re.compile(rf"(?=([{_UNSPACED}]{{2}}))")


def typical_words(documents_by_path: Sequence[Sequence[str]]) -> list[list[str]]:
    """Return for each path the words that are common in its documents, and less so in the other paths'."""
    counts = [Counter(word for text in texts for word in _words_in(text)) for texts in documents_by_path]
    overall, total = Counter[str](), sum(map(len, documents_by_path))
    for each in counts:
        overall.update(each)
    typical = []
    for own, size in zip(counts, map(len, documents_by_path), strict=True):
        scores = {
            word: _score(count, size, overall[word] - count, total - size)
            for word, count in sorted(own.items())
            if count >= LEAST_DOCUMENTS
        }
        typical.append([word for word, score in Counter(scores).most_common(WORDS_SHOWN) if score > 0])
    return typical


def _words_in(text: str) -> set[str]:
    text = text[:READ_CHARACTERS].lower()
    words = {word for word in _WORD.findall(text) if 3 <= len(word) <= 24 and word not in ENGLISH_STOP_WORDS}
    return words.union(_PAIR.findall(text))


def _score(count: int, size: int, other_count: int, other_size: int) -> float:
    """Weigh a word by the share of a path's documents that have it, and by how much smaller the others' share is."""
    share = count / size
    return share * math.log(share / ((other_count + 0.5) / (other_size + 1))) if other_size else share
