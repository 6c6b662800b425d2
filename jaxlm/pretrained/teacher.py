"""`distill.teacher`: gives a config its teacher's model, once the two are known to speak of the same tokens."""

from dataclasses import replace

from jaxlm.base.errors import ConfigError
from jaxlm.checkpoint.saved import SavedModel
from jaxlm.config.resolve import resolve
from jaxlm.config.schema import Config
from jaxlm.data.reading import CURRENT, Reading
from jaxlm.data.sampling.sources import Sources, open_sources
from jaxlm.data.tokenize.tokenizer import vocab_fingerprints
from jaxlm.pretrained.open import open_model


def with_teacher(config: Config, saved: SavedModel | None = None, reading: Reading = CURRENT) -> Config:
    if not config.distill.teacher:
        return config
    saved = saved or open_model(config.distill.teacher)
    saved.require_decoder("distill.teacher")
    for key in ("attention", "transform_model"):
        if key in saved.trained_with:
            raise ConfigError(
                f"distill.teacher ({saved.name}) was trained with components.{key}, which it cannot have."
            )
    config = open_sources(config, reading=reading).config_with_outputs()
    check_vocabulary(saved, open_sources(config, reading=reading))
    return resolve(replace(config, teacher=saved.model))


def check_vocabulary(saved: SavedModel, sources: Sources) -> None:
    """With one tokenizer, the two may pad it to different sizes."""
    if not sources.config_tokenizer():
        sources.open_all()  # prepared data notes its tokenizer
    ours = sources.any_tokenizer()
    teacher = f"distill.teacher ({saved.name})"
    if ours and saved.data.tokenizer:
        theirs = saved.tokenizer()
        if vocab_fingerprints(ours).isdisjoint(vocab_fingerprints(theirs)):
            raise ConfigError(
                f"{teacher} has another vocabulary: its tokenizer has {theirs.vocab_size:,} tokens, and the student's, "
                f"{ours.name}, has {ours.vocab_size:,} that differ. Set data.tokenizer to {saved.data.tokenizer}, or "
                "name another teacher."
            )
    elif saved.model.vocab_size != sources.config.model.vocab_size:
        raise ConfigError(
            f"{teacher} has a vocabulary of {saved.model.vocab_size:,} tokens, and the student one of "
            f"{sources.config.model.vocab_size:,}. Set model.vocab_size to the teacher's, or name another teacher."
        )
