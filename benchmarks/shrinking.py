"""A model with fewer layers, on which twenty real batches take a minute. Its vocabulary shrinks in proportion.

Each of the real tokenizer's tokens becomes a made-up word, so the texts keep their lengths and shared prefixes.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, set_seed

from curri_plugins import load_preferences
from curri_plugins.base.errors import CurriError

_SPECIAL = ("<pad>", "</s>", "user", "assistant", "system")
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def write_model(config: Any, folder: Path) -> list[str]:
    """With random weights, and a tokenizer of made-up words. Returns those."""
    words = [f"w{number}" for number in range(config.vocab_size - len(_SPECIAL))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate([*_SPECIAL, *words])}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "chat_template": _TEMPLATE}
    PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)
    config.update({"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None})
    set_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return words


def shrink(name: str, data: Path, layers: int, folder: Path) -> Path:
    """Write the model into `folder`, and return the data in its words."""
    config, tokenizer = AutoConfig.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    config.update({"vocab_size": config.vocab_size * layers // config.num_hidden_layers, "num_hidden_layers": layers})
    words = write_model(config, folder)

    def translated(value: Any) -> Any:
        if isinstance(value, str):
            return " ".join(words[token % len(words)] for token in tokenizer(value).input_ids)
        if isinstance(value, dict):
            return value | {"content": translated(value["content"])}
        return [*map(translated, value)] if isinstance(value, list) else value

    try:
        rows = load_preferences(data, "list").select_columns(["prompt", "responses", "scores"])
    except CurriError:
        rows = load_preferences(data).select_columns(["prompt", "chosen", "rejected"])
    with (path := folder / "data.jsonl").open("w") as file:
        file.writelines(f"{json.dumps({name: translated(value) for name, value in row.items()})}\n" for row in rows)
    return path
