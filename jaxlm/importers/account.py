"""What an import makes of each key of its sources."""

from dataclasses import dataclass, field
from typing import Any, Literal

from jaxlm.config.errors import ConfigError

Status = Literal["mapped", "no_effect", "unsupported"]


@dataclass
class Account:
    values: dict[str, Any] = field(default_factory=dict)  # by our dotted keys
    keys: list[dict[str, str]] = field(default_factory=list)
    assumed: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def note(self, key: str, status: Status, note: str) -> None:
        self.keys.append({"key": key, "status": status, "note": note})

    def assume(self, key: str, value: Any, note: str) -> None:
        self.values[key] = value
        self.assumed.append({"key": key, "value": value, "note": note})


def unsupported(source: object, key: str, value: Any, reason: str) -> ConfigError:
    return ConfigError(f"{source} sets {key} to {str(value)[:200]}, which jaxlm does not implement. {reason}")
