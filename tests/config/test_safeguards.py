"""Names in the log that only some runs have."""

import pytest

import jaxlm
from jaxlm.config.load import parse_config
from jaxlm.config.safeguards import is_reserved_metric
from tests.helpers import tiny


@pytest.mark.parametrize(
    ("name", "logs", "lacks"),
    [
        ("moe_z_loss", dict(moe=dict(experts=4, z_loss=0.1)), dict(moe=dict(experts=4))),
        ("mtp_loss", dict(mtp=dict(depth=1)), {}),
    ],
)
def test_a_loss_can_stop_a_run_and_is_reserved_only_where_it_is_logged(name, logs, lacks):
    stop = dict(when=f"{name} < 1")
    assert is_reserved_metric(parse_config(tiny(model=logs, stop=stop)), name)
    assert not is_reserved_metric(parse_config(tiny(model=lacks)), name)
    with pytest.raises(jaxlm.ConfigError, match=f"names {name}, which is no metric"):
        parse_config(tiny(model=lacks, stop=stop))


def test_a_watched_name_is_judged_only_once_the_sources_model_is_known():
    config = tiny(model=dict(vocab_size=None), train=dict(init_from="source"), stop=dict(when="mtp_loss < 1"))
    assert parse_config(config).stop.when == "mtp_loss < 1"
