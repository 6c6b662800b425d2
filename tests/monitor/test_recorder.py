import jax.numpy as jnp
import pytest

from jaxlm.config.load import parse_config
from jaxlm.monitor.console import show_messages
from jaxlm.monitor.metrics_file import MetricsFile
from jaxlm.monitor.recorder import Recorder
from tests.helpers import rows, tiny

METRICS = {"loss": jnp.float32(2.5), "grad_norm": jnp.float32(jnp.nan), "overflows_in_a_row": jnp.int32(0)}
METRICS |= dict.fromkeys(("param_norm", "loss_scale", "lr"), jnp.float32(1))


def test_rows_come_a_step_late_with_exact_counts_and_valid_json(tmp_path):
    config = parse_config(tiny(train=dict(steps=10**9, global_batch=1023), data=dict(seq_len=4097)))
    recorder = Recorder(config, MetricsFile(tmp_path, None), peak_tokens_per_second=1e12)
    recorder.begin(999_998, 10**9, {})
    recorder.dispatched(999_999, METRICS)
    assert rows(tmp_path) == []
    recorder.dispatched(1_000_000, METRICS)
    (row,) = rows(tmp_path)
    assert (row["step"], row["tokens"], row["grad_norm"]) == (999_999, 4_191_226_808_769, None)
    assert row["mfu"] == pytest.approx(row["tokens_per_second"] / 1e12)


def test_a_terminal_gets_a_bar_with_loss_rate_norm_speed_mfu_and_time_left(tmp_path, monkeypatch, capsys):
    for name, value in dict(TTY_COMPATIBLE="1", TERM="xterm", COLUMNS="120").items():
        monkeypatch.setenv(name, value)
    show_messages()
    recorder = Recorder(parse_config(tiny()), MetricsFile(tmp_path, None), peak_tokens_per_second=1e12)
    recorder.begin(0, 6, {})
    recorder.dispatched(1, METRICS)
    recorder.catch_up()
    recorder.close()
    shown = capsys.readouterr().out
    assert all(
        part in shown
        for part in ("step 1/6", "━", "loss 2.5000", "lr 1.00e+00", "grad norm nan", "tokens/s", "MFU", "left")
    )
