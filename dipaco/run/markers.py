"""The special tokens and chat templates of a tokenizer that the organiser supplied.

It travels in a stranger's manifest. So tokens are ids under names from a fixed list, and a template is bounded text
that is run only under the limits of `dipaco/data/template_process.py`.
"""

from typing import Annotated, Literal

from pydantic import Field

from dipaco.run.schema import Count, Schema

MAX_TEMPLATES = 8
MAX_TEMPLATE_CHARACTERS = 50_000
MAX_OTHER_TOKENS = 4096
TokenRole = Literal["bos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"]
TemplateName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]  # `transformers` makes a file's name of it
Template = Annotated[str, Field(max_length=MAX_TEMPLATE_CHARACTERS)]


class Markers(Schema):
    start: Count | None = None  # goes before each document, as the source expects
    bos_token_id: Count | None = None  # in the source's config, which may name one and put it nowhere
    stops: tuple[Count, ...] = Field(default=(), max_length=64)  # end a generated text, as a document's end does
    roles: dict[TokenRole, Count] = Field(default_factory=dict)
    others: tuple[Count, ...] = Field(default=(), max_length=MAX_OTHER_TOKENS)
    split_special_tokens: bool = False  # one that a text spells out is ordinary text
    chat_templates: dict[TemplateName, Template] = Field(default_factory=dict, max_length=MAX_TEMPLATES)
    # The corpus has chats, so the router also reads the user's words in a text that the template's markers are in.
    routes_chats: bool = Field(default=False, exclude_if=lambda routes: not routes)

    @property
    def ids(self) -> list[int]:
        every = [self.start, self.bos_token_id, *self.stops, *self.roles.values(), *self.others]
        return [each for each in every if each is not None]
