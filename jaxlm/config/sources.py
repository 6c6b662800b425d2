"""Which sources each part of a run trains on, and which are held out."""

from dataclasses import replace

from jaxlm.base.errors import ConfigError
from jaxlm.base.secrets import check_plain_url
from jaxlm.config.schema import Config, DataConfig, Source, Stage, StageData

MAIN = "train"  # the name of `data.train` as a source


class HeldOutSource(Source):
    """One that is named for evaluation. Its folder gives its validation split."""


def with_text_fields(data: DataConfig, sources: tuple[Source, ...]) -> tuple[Source, ...]:
    return tuple(replace(source, text_field=source.text_field or data.text_field) for source in sources)


def reports_each_source(config: Config) -> bool:
    return bool(
        config.data.mixture or config.data.eval_sets or any(stage.data != StageData() for stage in config.stages)
    )


def mixture_of(data: DataConfig, stage: Stage | None = None) -> tuple[Source, ...]:
    if stage and (stage.data.mixture or stage.data.train):
        return with_text_fields(data, stage.data.mixture or (Source(stage.name, stage.data.train or ""),))
    return with_text_fields(data, data.mixture or (Source(MAIN, data.train),))


def key_of(source: Source) -> tuple[str, str | None]:
    """Sources that agree in this are one stream, under whatever names and weights."""
    return source.path, source.text_field


def training_sources(config: Config) -> list[Source]:
    found: dict[tuple[str, str | None], Source] = {}
    for stage in config.stages or (None,):
        for source in mixture_of(config.data, stage):
            found.setdefault(key_of(source), source)
    return list(found.values())


def eval_sources(config: Config) -> list[Source]:
    """The held-out sets that the config names. With none, `data.split` holds out a part of each training source."""
    data = config.data
    named = [HeldOutSource(each.name, each.path, 1, each.text_field) for each in data.eval_sets]
    sets = [HeldOutSource("eval", data.eval)] if data.eval else named
    sets += [HeldOutSource(stage.name, stage.data.eval) for stage in config.stages if stage.data.eval]
    return list(with_text_fields(data, tuple(sets)))


def opened_sources(config: Config) -> list[Source]:
    return [*training_sources(config), *(eval_sources(config) if config.eval.every else ())]


def uses_builtin(config: Config) -> bool:
    return any(source.path == "builtin" for source in (*training_sources(config), *eval_sources(config)))


def check_has_data(config: Config) -> None:
    """The default, `builtin`, is for trying a model out. Nobody means to fine-tune on it."""
    has_default = any(source.name == MAIN and source.path == "builtin" for source in training_sources(config))
    if (
        config.train.init_from
        and config.stated.is_fine_tuning_file
        and has_default
        and "data.train" not in config.stated
    ):
        raise ConfigError(
            f"data.train is not set, so there is no data to fine-tune {config.train.init_from} on. Add "
            "--config.data.train=PATH, or --config.data.train=builtin to try it on Python's standard library."
        )


def check_urls(config: Config) -> None:
    """Before any message can quote one."""
    parts = {"data": config.data, **{f"stages.{i}.data": stage.data for i, stage in enumerate(config.stages)}}
    for name, part in parts.items():
        for key, value in vars(part).items():
            if key in ("train", "eval"):
                check_plain_url(value or "", f"{name}.{key}")
            for i, source in enumerate(value if key in ("mixture", "eval_sets") else ()):
                check_plain_url(source.path, f"{name}.{key}.{i}.path")
    check_plain_url(config.data.cloze.titles or "", "data.cloze.titles")


def check_sources(config: Config) -> None:
    check_urls(config)
    data = config.data
    rivals = {
        "data.train and data.mixture": data.train != "builtin" and data.mixture,
        "data.eval and data.eval_sets": data.eval and data.eval_sets,
    }
    rivals |= {
        f"stages.{i}.data.train and its mixture": s.data.train and s.data.mixture for i, s in enumerate(config.stages)
    }
    for both, clash in rivals.items():
        if clash:
            raise ConfigError(
                f"{both} are both set, and one takes the other's place. Set the second to (), or leave out the first."
            )
    own_data = config.stages and all(stage.data.train or stage.data.mixture for stage in config.stages)
    if own_data and (data.train != "builtin" or data.mixture):
        unused = "data.mixture" if data.mixture else f"data.train ({data.train})"
        raise ConfigError(f"{unused} would not be used, since every stage has its own data. Set stages.N.data.train.")
    for stage in config.stages or (None,):
        keys = [key_of(source) for source in mixture_of(data, stage)]
        for key in keys:
            if keys.count(key) > 1:
                raise ConfigError(f"A mixture names {key[0]} twice. Name it once, with the sum of the weights.")
        if not any(source.weight for source in mixture_of(data, stage)):
            raise ConfigError(
                f"Every weight in {f'the mixture of stage {stage.name}' if stage else 'data.mixture'} is 0. Raise one."
            )
    for sources in (training_sources(config), eval_sources(config)):
        names = [source.name for source in sources]
        repeated = next((name for name in names if names.count(name) > 1), None)
        if repeated:
            paths = " and ".join(source.path for source in sources if source.name == repeated)
            raise ConfigError(
                f"The name {repeated!r} is given to {paths}. Give each source, and each stage, a name of its own."
            )
    if data.order != "jaxlm" and (len(training_sources(config)) > 1 or not data.shuffle):
        raise ConfigError(
            f"data.order ({data.order}) replays the shuffling of one source. It needs data.shuffle, and no mixture."
        )
