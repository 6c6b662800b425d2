import io
import os

from jaxlm.monitor import streams


def test_a_console_that_nobody_reads_holds_nothing_up_and_gets_what_comes_once_it_is_read(monkeypatch):
    monkeypatch.setattr(streams, "PATIENCE_SECONDS", 0.01)
    reading, writing = os.pipe()
    with io.FileIO(reading) as reader, io.FileIO(writing, "w") as file:
        write = streams.lossy_write(file)
        assert write(b"x" * 2**22) == 2**22
        assert write(b"dropped") == 7
        assert set(reader.read(2**22)) == set(b"x")
        write(b"y" * 10_000)
        assert reader.read(2**22) == b"y" * 10_000
