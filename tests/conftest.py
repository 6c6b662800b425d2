import http.server
import os
import threading
from pathlib import Path

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Tiny models spend their time compiling, and this halves it. Processes that tests start run without it.
QUICK_COMPILE = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", QUICK_COMPILE if os.environ["JAX_PLATFORMS"] == "cpu" else "")
os.environ["WANDB_MODE"] = "offline"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps tests out of the user's cache, and lets them share the programs that they compile."""
    from jaxlm.cluster.process import use_compile_cache

    cache = tmp_path_factory.mktemp("cache")
    if "PYTEST_XDIST_WORKER" in os.environ:
        of_all_workers = tmp_path_factory.getbasetemp().parent / "compiled"
        of_all_workers.mkdir(exist_ok=True)
        (cache / "compiled").symlink_to(of_all_workers)
    os.environ["JAXLM_CACHE"] = str(cache)
    use_compile_cache()


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """It takes a second at the end of each run. Processes that tests start still write theirs."""
    monkeypatch.setattr("jaxlm.training.announce.report_on", lambda workdir: None)


@pytest.fixture(autouse=True)
def draws_on_one_device(monkeypatch):
    """Compiling the draws anew for each mesh takes seconds. A test in test_transformer.py shows them to be the same."""
    import jax

    from jaxlm.model.init import _draw
    from jaxlm.parallel.mesh import replicated

    def draw(seed, name_hash, spec, law, sharding):
        alone = replicated(jax.sharding.Mesh(sharding.mesh.devices.flat[:1], "device"))
        return jax.device_put(_draw(seed, name_hash, spec, law, alone), sharding)

    monkeypatch.setattr("jaxlm.model.init._draw", draw)


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("JAXLM_TEST_DATA"):
        pytest.skip("JAXLM_TEST_DATA does not name the folder of public test data")
    return Path(os.environ["JAXLM_TEST_DATA"])


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from tests.helpers import sentences, write_jsonl

    return str(write_jsonl(tmp_path_factory.mktemp("corpus") / "sentences.jsonl", sentences(200)))


@pytest.fixture
def serve_as_hub(tmp_path, monkeypatch):
    """Points the hub's client, with an empty cache, at a server on the loopback that has the given handler."""
    from huggingface_hub import constants

    from jaxlm.base.hub_repository import repository

    servers = []

    def serve(handler):
        server = http.server.HTTPServer(("127.0.0.1", 0), handler)
        servers.append(server)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        return server

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's own tries
    yield serve
    repository.cache_clear()
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def two_devices(monkeypatch):
    """For the loop, where eight would only be slower."""
    import jax

    monkeypatch.setattr("jaxlm.training.prepare.all_devices", lambda: jax.devices()[:2])


def pytest_runtest_setup(item):
    if item.get_closest_marker("oracle"):
        pytest.importorskip("torch", reason="the oracle tests need PyTorch: make test-oracle")
    if item.get_closest_marker("h100"):
        from jaxlm.cluster.process import has_cuda_plugin

        if not has_cuda_plugin():
            pytest.skip("compiling for H100 needs the plan extra: make test-h100")
    if item.get_closest_marker("gpu"):
        import jax

        if jax.default_backend() != "gpu":
            pytest.skip("needs a GPU, and JAX_PLATFORMS=cuda,cpu")
