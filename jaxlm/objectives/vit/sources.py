"""Opens folders of images, whose names are the classes."""

from dataclasses import replace

from jaxlm.base.errors import ConfigError
from jaxlm.config.resolve import resolve
from jaxlm.config.schema import Config, Source
from jaxlm.config.sources import HeldOutSource, training_sources
from jaxlm.data.remote.path import data_path
from jaxlm.data.sampling.examples import Examples
from jaxlm.data.sampling.sources import ExampleSources
from jaxlm.objectives.vit.images import ClassFolders, class_files, first_share


class ImageSources(ExampleSources):
    def classes(self, source: Source) -> dict[str, list[str]]:
        return class_files(source.path, isinstance(source, HeldOutSource), self.reading)

    def check_name(self, source: Source) -> None:
        self.classes(source)

    def examples(self, source: Source, held_out: bool) -> Examples:
        return ClassFolders(self.config, source.path, self.classes(source), self.split_of(source), held_out)

    def config_with_outputs(self) -> Config:
        """Given `model.image.classes`, the data need not be at hand."""
        config = self.config
        image = config.model.image
        paths = [source.path for source in training_sources(config) if source.path != "synthetic"]
        if not image.labels and paths and (image.classes is None or all(data_path(p).is_dir() for p in paths)):
            names = sorted({name for path in paths for name in class_files(path, reading=self.reading)})
            image = replace(image, labels=tuple(first_share(names, config.data.images.class_fraction)))
        if not (image.classes or image.labels):
            raise ConfigError("model.image.classes is None, and synthetic data has no folders to count. Set it.")
        return resolve(replace(config, model=replace(config.model, image=image)))
