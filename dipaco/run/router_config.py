"""How documents are divided among the paths."""

from dipaco.run.schema import Schema


class RouterConfig(Schema):
    balance: bool = True
