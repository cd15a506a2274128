"""An Ollama Modelfile. The organiser chose the chat template and the tokens, so their text is only ever quoted."""

import json

from dipaco.data.tokenizer import Tokenizer
from dipaco.export.turns import AroundTurns, around_turns


def modelfile(tokenizer: Tokenizer, weights: str) -> str:
    around = around_turns(tokenizer)
    stops = (tokenizer.decode([each], markers=True) for each in tokenizer.stops)
    lines = [f"FROM ./{weights}", f'TEMPLATE """{_template(around) if around else "{{ .Prompt }}"}"""']
    lines += [f'PARAMETER stop "{each}"' for each in stops if each and each.isprintable() and '"' not in each]
    return "\n".join(lines) + "\n"


def _template(around: AroundTurns) -> str:
    """Return a Go template for turns that alternate and end with the user's. It has no place for tools."""
    text = {name: "{{ " + json.dumps(each, ensure_ascii=False) + " }}" for name, each in vars(around).items()}
    return (
        "{{ if .System }}" + text["to_system"] + "{{ .System }}" + text["system_to_user"]
        + "{{ else }}" + text["to_user"] + "{{ end }}{{ range .Messages }}"
        + '{{ if eq .Role "user" }}{{ .Content }}' + text["user_to_answer"]
        + '{{ else if eq .Role "assistant" }}{{ .Content }}' + text["answer_to_user"]
        + "{{ end }}{{ end }}"
    )  # fmt: skip
