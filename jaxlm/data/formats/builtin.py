"""The corpus that needs no download: the source of Python's standard library."""

import json
import platform
import sysconfig
import zlib
from pathlib import Path

from jaxlm.base.errors import DataError
from jaxlm.base.paths import cache_folder, crc_of, recall, remember, write_whole
from jaxlm.data.formats.decoding import blaming

FILE_NAME = "builtin.jsonl"
SPLIT = "98,2"
# Other people's packages, tests, and generated tables.
LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}


def library_text(library: Path) -> str:
    files = [file for file in library.glob("*.py") if not file.name.startswith("_sysconfigdata")]
    for package in library.iterdir():
        if package.name not in LEFT_OUT and (package / "__init__.py").is_file():
            files += [file for file in package.rglob("*.py") if not LEFT_OUT & set(file.relative_to(library).parts)]
    if not files:
        raise DataError(f"builtin is made from the .py files in {library}, and there are none. Set data.train.")
    # In a scrambled order, so that the held-out end is like the rest.
    files.sort(key=lambda file: (zlib.crc32(file.relative_to(library).as_posix().encode()), file))
    return "".join(json.dumps({"text": file.read_text("utf-8", "replace")}) + "\n" for file in files)


def builtin_file(workdir: Path | None) -> Path:
    """A run's own copy if it has one, since another Python has another library."""
    if workdir and (workdir / FILE_NAME).is_file():
        return workdir / FILE_NAME
    library = Path(sysconfig.get_path("stdlib"))
    file = cache_folder() / "builtin" / f"{platform.python_version()}-{zlib.crc32(bytes(library)):08x}.jsonl"
    memo = file.with_suffix(".crc")
    with blaming(file):
        stored = file.read_bytes() if file.is_file() else b""
    if recall(memo) == crc_of(stored):
        return file
    text = library_text(library).encode()
    if text != stored:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_whole(file, text)
        except OSError as error:
            raise DataError(f"Cannot write {file}: {error.strerror}. Set JAXLM_CACHE to a folder with room.") from None
    remember(memo, crc_of(text))
    return file


def copy_builtin(workdir: Path, source: Path | None = None) -> None:
    """From the run folder `source`, if that has a copy."""
    if not (workdir / FILE_NAME).is_file():
        write_whole(workdir / FILE_NAME, builtin_file(source).read_bytes())
