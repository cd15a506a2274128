"""Conversations of real text, and a tiny model with a chat template."""

from functools import cache

import tokenizers
from transformers import TokenizersBackend

from dipaco.data.tokenizer import Tokenizer
from tests.support.pretrained import save_source

SPECIAL = ["<|im_start|>", "<|im_end|>", "<s>", "<|call|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As many models' do, it starts every conversation with more tokens than the router reads.
WITH_A_SYSTEM_TURN = "<|im_start|>system\nYou are a helpful assistant named Trial<|im_end|>\n" + CHATML


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]


def chats_of(documents, count=80):
    """Questions and answers of several lengths."""
    texts = (" ".join(text.split()) for text in documents[:count])
    return [turns(text[: 20 + at % 30].strip(), text[50 : 60 + at % 50].strip()) for at, text in enumerate(texts)]


@cache
def _trained(documents):
    return Tokenizer.train(documents, 300).content.decode()


def chat_tokenizer(documents, template):
    inner = tokenizers.Tokenizer.from_str(_trained(tuple(documents[:20])))
    inner.add_special_tokens(SPECIAL)
    return TokenizersBackend(tokenizer_object=inner, bos_token="<s>", eos_token="<|end|>", chat_template=template)


def save_instruct(folder, documents, template=WITH_A_SYSTEM_TURN):
    model = save_source(folder, "llama", documents, max_position_embeddings=256)
    chat_tokenizer(documents, template).save_pretrained(folder)
    return model
