"""How documents are divided among the paths."""

from typing import Literal, Self

from pydantic import Field, model_validator

from dipaco.run.model_config import MAX_PATHS
from dipaco.run.schema import Schema


class RouterConfig(Schema):
    kind: Literal["kmeans", "product", "discriminative", "random"] = "kmeans"
    features: Literal["hidden", "embeddings", "encoder", "tokens"] = "hidden"
    encoder: str | None = Field(default=None, min_length=1, max_length=1000)
    balance: bool | None = None
    overlap: int = Field(default=1, ge=1, le=MAX_PATHS)
    mix: float = Field(default=0.0, ge=0, lt=1)

    @property
    def balanced(self) -> bool:
        """Unless told otherwise, a discriminative router keeps the shares of its labels."""
        return self.kind != "discriminative" if self.balance is None else self.balance

    def published(self) -> Self:
        """The manifest is public, so it doesn't say where the encoder lay. The router's file has a copy."""
        return self.model_copy(update={"encoder": self.encoder and "given"})

    def check_for(self, paths: int) -> None:
        if self.overlap > paths:
            raise ValueError(f"router.overlap ({self.overlap}) must be at most the number of paths, which is {paths}")
        if self.mix and self.overlap == paths:
            raise ValueError("every path gets every document, so router.mix would change nothing; leave it out")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind == "random" and self.features != "hidden":
            raise ValueError('router.kind = "random" reads no features, so leave router.features out')
        if self.features == "encoder" and not self.encoder:
            raise ValueError('router.features = "encoder" needs router.encoder, a name on the hub or a folder')
        if self.encoder and self.features != "encoder":
            raise ValueError('router.encoder is used only with router.features = "encoder"; set that, or leave it out')
        return self
