import jax
import pytest

from tests.families import exported


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny Llama in Hugging Face's files. No test changes it."""
    return exported("llama", tmp_path_factory.mktemp("base") / "model", layers=1)


@pytest.fixture(scope="module", autouse=True)
def one_device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxlm.training.prepare.all_devices", lambda: jax.devices()[:1])
        patch.setattr("jaxlm.training.announce.report_on", lambda workdir: None)
        yield
