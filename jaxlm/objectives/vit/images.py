"""Images in a folder for each class."""

import io
import math
import os
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxlm.base.errors import ConfigError, DataError, is_transient, some
from jaxlm.base.log import warn_once
from jaxlm.base.threads import map_on_threads
from jaxlm.config.schema import Config, ImageInput
from jaxlm.data.formats.files import count_links, leads_back_up, raise_if_transient, walk
from jaxlm.data.formats.splits import PREFERRED, SPLIT_WORD
from jaxlm.data.reading import CURRENT, Reading
from jaxlm.data.remote.hub import hub_url
from jaxlm.data.remote.path import RemotePath, data_path
from jaxlm.data.sampling.examples import Examples, part_of
from jaxlm.data.sampling.samples import Sample, spread
from jaxlm.data.store.integrity import digest

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")  # whatever a file's name, no other decoder sees it
MOST_PIXELS = 2**26
CHECKED_FIRST = 64
ASPECTS = (3 / 4, 4 / 3)  # of a training crop


def pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise ConfigError('Images need the vision extra. In a checkout, run: pip install ".[vision]"') from None
    warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)  # our limit is lower
    return PIL


def image_folders(root: Path, follows_loops: bool) -> Iterator[tuple[Path, list[str]]]:
    if isinstance(root, RemotePath):
        yield from ((folder, names) for folder, names in walk(root) if "__MACOSX" not in folder.parts)
        return
    for folder, inner, names in os.walk(root, onerror=raise_if_transient, followlinks=True):
        inner[:] = sorted(name for name in inner if not name.startswith((".", "__MACOSX")))
        inner[:] = [name for name in inner if follows_loops or not leads_back_up(Path(folder, name))]
        yield Path(folder), names


def images_by_folder(root: Path, follows_loops: bool) -> dict[Path, list[str]]:
    found = {}
    for folder, names in image_folders(root, follows_loops):
        images = [f"{folder}/{name}" for name in names if name.lower().endswith(SUFFIXES) and name[0] != "."]
        if images and folder != root:
            found[folder] = images
    return found


def without_repeats(folders: Collection[Path]) -> list[Path]:
    originals = dict[Path, Path]()
    for folder in sorted(folders, key=count_links):
        originals.setdefault(folder.resolve(), folder)
    if repeated := sorted(map(str, set(folders) - set(originals.values()))):
        warn_once(f"Left out links to folders that are taken, such as {some(repeated, 4)}.")
    return list(originals.values())


def split_folder(root: Path, folders: Collection[Path], held_out: bool) -> Path:
    """`root`, unless it holds only splits with the classes inside them. A class may well be called `train`."""
    paths = [folder.relative_to(root).parts for folder in folders]
    words = {path[0]: SPLIT_WORD.fullmatch(path[0]) for path in paths}
    if not (all(words.values()) and any(len(path) > 1 for path in paths)):
        return root
    names = {word.lastgroup: name for name, word in words.items() if word}
    wanted = next(names[split] for split in PREFERRED[held_out] if split in names)
    warn_once(f"{root} holds splits, of which {wanted} is taken for {'evaluation' if held_out else 'training'}.")
    return root / wanted


def class_files(spec: str, held_out: bool = False, reading: Reading = CURRENT) -> dict[str, list[str]]:
    """Each class's images, all sorted by name. jaxlm 0.1 took splits for classes, and every link."""
    root = data_path(spec)
    on_hub = hub_url(spec)
    if on_hub and on_hub.has_query:
        raise DataError(f"{spec} names a subset or a split, and images come in class folders. Name their folder.")
    is_released = reading.version == 1
    images = images_by_folder(root, follows_loops=is_released)
    root = root if is_released or not images else split_folder(root, images, held_out)
    folders = [folder for folder in images if root in folder.parents]
    found = dict[str, list[str]]()
    for folder in folders if is_released else without_repeats(folders):
        found.setdefault(folder.relative_to(root).parts[0], []).extend(images[folder])
    if not found:
        raise DataError(f"{spec} holds no images in class folders. Give a folder with files such as cat/1.jpg in it.")
    return {name: sorted(found[name]) for name in sorted(found)}


def first_share(items: list[str], share: float) -> list[str]:
    return items[: max(int(round(len(items) * share, 6)), 1)]


def decoded(file: str, channels: int, content: bytes | None = None) -> Any:
    """Upright, and on white where it is transparent."""
    pil = pillow()
    try:
        with pil.Image.open(file if content is None else io.BytesIO(content), formats=FORMATS) as stored:
            if stored.width * stored.height > MOST_PIXELS:
                raise pil.Image.DecompressionBombError
            image = pil.ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # 16 bits, which a conversion would clip
            image = pil.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = pil.Image.alpha_composite(pil.Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB" if channels == 3 else "L")
    except pil.Image.DecompressionBombError:
        raise DataError(f"{file} has more than the limit of {MOST_PIXELS:,} pixels. Scale it down") from None
    except Exception as error:  # each decoder has errors of its own
        if is_transient(error):
            raise DataError(f"{file} cannot be read: {error}.") from None
        raise DataError(f"{file} is not a whole image ({error}). Replace it") from None


def random_box(width: int, height: int, least: float, rng: np.random.Generator) -> tuple[float, ...]:
    for _ in range(10 if least < 1 else 0):
        area = width * height * rng.uniform(least, 1)
        aspect = math.exp(rng.uniform(*np.log(ASPECTS)))
        across = math.sqrt(area * aspect)
        down = math.sqrt(area / aspect)
        if across <= width and down <= height:
            left = rng.uniform(0, width - across)
            top = rng.uniform(0, height - down)
            return left, top, left + across, top + down
    return 0, 0, width, height


def label_numbers(spec: str, names: list[str], image: ImageInput, fraction: float) -> dict[str, int]:
    """By name. Folders with other names, such as ImageNet's codes, go by their order if there is one for each class."""
    known = {name: image.labels.index(name) for name in names if name in image.labels}
    if len(known) == len(names) or (known and fraction < 1):
        return known
    if not known and len(names) == image.classes:
        warn_once(f"The folders of {spec} are not named as the model's classes, and are taken for them in order.")
        return {name: number for number, name in enumerate(names)}
    stranger = next(name for name in names if name not in known)
    raise DataError(f"{spec} has the class {stranger}, which is not among the model's. Rename or remove that folder.")


class ClassFolders(Examples):
    is_slow = True

    def __init__(
        self, config: Config, spec: str, found: dict[str, list[str]], split: str | None, held_out: bool
    ) -> None:
        super().__init__(config)
        settings = config.data.images
        labels = label_numbers(spec, list(found), config.model.image, settings.class_fraction)
        self.root = data_path(spec)
        self.is_remote = isinstance(self.root, RemotePath)
        self.files = [
            (file, label)
            for name, label in labels.items()
            for file in first_share(part_of(found[name], split, held_out), 1 if held_out else settings.data_fraction)
        ]
        self.remark = f"{len(labels):,} classes"
        map_on_threads(self.__getitem__, list(spread(len(self), CHECKED_FIRST)), CHECKED_FIRST if self.is_remote else 1)

    def __len__(self) -> int:
        return len(self.files)

    def origin(self, index: int) -> str:
        return self.files[index][0]

    def identity(self) -> str:
        """Of the names alone, so that a run goes on once a broken image is replaced."""
        return digest([(file.removeprefix(str(self.root)), label) for file, label in self.files])

    def draw(self, index: int, rng: np.random.Generator, is_training: bool) -> Sample:
        (file, label) = self.files[index]
        form = self.config.model.image
        settings = self.config.data.images
        content = RemotePath(file).read_bytes() if self.is_remote else None  # a denial is no broken image
        try:
            image = decoded(file, form.channels, content)
        except DataError as error:
            if is_transient(error):  # passing over a sound image would change the run
                raise
            if not self.config.data.skip_bad_lines:
                raise DataError(f"{error}, or set data.skip_bad_lines to pass over such files.") from None
            warn_once(f"{error}. Until then it counts for nothing.")
            return self.padded({"images": 0, "labels": 0, "weights": 0})
        box = random_box(image.width, image.height, settings.min_crop if is_training else 1, rng)
        pixels = np.asarray(image.resize((form.width, form.height), pillow().Image.Resampling.BILINEAR, box))
        pixels = pixels[:, ::-1] if is_training and settings.flip and rng.random() < 0.5 else pixels
        return self.padded({"images": pixels.reshape(self.fields["images"].shape), "labels": label, "weights": 1})
