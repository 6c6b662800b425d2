"""Whether `train.init_from` still names the weights that a run began with."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxlm.base.errors import ConfigError, DataError, unless_transient
from jaxlm.base.hub import is_local
from jaxlm.checkpoint.integrity import Manifest
from jaxlm.cluster.peers import Peers
from jaxlm.config.schema import Config

if TYPE_CHECKING:
    from jaxlm.checkpoint.saved import SavedModel

FORMAT = 1


def source_record(saved: "SavedModel") -> dict[str, Any]:
    """For a checkpoint's manifest. A run that jaxlm 0.1 began has none."""
    weights = saved.weights()
    return {"format": FORMAT, "fingerprint": weights.fingerprint() if hasattr(weights, "fingerprint") else None}


def is_same_source(before: str, now: str, checkpoint: Manifest, peers: Peers) -> bool:
    if Path(before).expanduser().resolve() == Path(now).expanduser().resolve():
        return True
    record = checkpoint.get("source") or {}
    if not (record.get("fingerprint") and is_local(now)):  # a hub's model would have to be downloaded first
        return False
    from jaxlm.pretrained.open import open_model

    with unless_transient(ConfigError, DataError):
        return source_record(open_model(now, peers=peers)) == record
    return False


def check_same_source(config: Config, checkpoint: Manifest, workdir: Path, peers: Peers) -> None:
    """A resume goes on from its checkpoint, so another source would have no effect, whatever the user accepts."""
    before = checkpoint["config"]["train"]["init_from"]
    now = config.train.init_from
    if before == now or (before and now and is_same_source(before, now, checkpoint, peers)):
        return
    began = f"from the weights of {before}" if before else "from scratch"
    afresh = f"from {now}" if now else "from scratch"
    raise ConfigError(
        f"{workdir} began {began}, and train.init_from is now {now}. To start {afresh}, give another --workdir. "
        f"To resume, set train.init_from to {before} again" + (", even if that has moved or gone." if before else ".")
    )
