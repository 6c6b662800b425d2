"""A tokenizer and its chat template as the files that transformers reads."""

import json
from pathlib import Path
from typing import Any

from jaxlm.base.hub import find_file, read_json
from jaxlm.config.schema import DataConfig
from jaxlm.data.chat.encoder import ChatEncoder
from jaxlm.data.tokenize.tokenizer import HubTokenizer, Tokenizer, byte_definition, named_tokens

TEMPLATE_FILE = "chat_template.jinja"
KEPT_SETTINGS = ("additional_special_tokens", "padding_side", "truncation_side")


def tokenizer_files(tokenizer: Tokenizer, template_file: str | None) -> dict[str, str]:
    """The text of each, by its name."""
    settings: dict[str, Any] = named_tokens(tokenizer)
    settings["eos_token"] = next(text for text, i in tokenizer.special.items() if i == tokenizer.eod)
    settings |= {key: tokenizer.settings[key] for key in KEPT_SETTINGS if key in tokenizer.settings}
    # This class takes tokenizer.json as it is. A family's own would put its own rules in place of some.
    settings.update(tokenizer_class="PreTrainedTokenizerFast", clean_up_tokenization_spaces=False)
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    if "[CLS]" in tokenizer.special:  # BERT's own class would know these
        usual = {f"{kind}_token": f"[{kind.upper()}]" for kind in ("cls", "sep", "mask", "pad", "unk")}
        settings = {key: text for key, text in usual.items() if text in tokenizer.special} | settings
        settings["model_input_names"].append("token_type_ids")

    chat = ChatEncoder(tokenizer, template_file)
    differing = {key: text for key, text in chat.variables.items() if settings.get(key, "") != text}
    template = "".join(f"{{% set {key} = {text!r} %}}\n" for key, text in differing.items()) + chat.source
    definition = tokenizer.definition if isinstance(tokenizer, HubTokenizer) else byte_definition()
    return {
        "tokenizer.json": json.dumps(definition, ensure_ascii=False),
        "tokenizer_config.json": json.dumps(settings, ensure_ascii=False, indent=2),
        TEMPLATE_FILE: template,
    }


def settings_for(name: str) -> DataConfig:
    """The settings that use the tokenizer in a model's folder or repository, if it has one."""
    file = find_file(name, "tokenizer.json", "model")
    if file is None:
        return DataConfig()
    if file.stat().st_size < 2**14 and read_json(file) == byte_definition():
        template = find_file(name, TEMPLATE_FILE, "model")
        return DataConfig(tokenizer="bytes", chat_template=str(template) if template else None)
    return DataConfig(tokenizer=str(file.parent.absolute()) if Path(name).expanduser().exists() else name)
