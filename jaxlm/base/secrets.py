"""Keeps keys and passwords out of what leaves the run folder."""

import os
import re
from typing import Any

from jaxlm.base.errors import ConfigError

URL = re.compile(r"([A-Za-z][\w+.-]+)://")
HUB_CHOICE = re.compile(r"\?(subset|split)=[^&?=]*(&(subset|split)=[^&?=]*)?$")
# The user and password of a URL, and a value that is named as a secret.
SECRET = re.compile(
    r"(?i)(?<=://)[^/@\s]+(?=@)|(?:(?<=token=)|(?<=key=)|(?<=secret=)|(?<=password=)|(?<=sig=)|(?<=signature=))[^&\s]+"
)


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_secrets(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_secrets(each) for each in value]
    return SECRET.sub("***", value) if isinstance(value, str) else value


def without_keys(text: str) -> str:
    for name, value in os.environ.items():
        if re.search("KEY|SECRET|TOKEN|PASSWORD|CREDENTIAL|CONNECTION_STRING", name.upper()) and len(value) > 3:
            text = text.replace(value, "***")
    return re.sub(r"(?<=://)[^/\s]*@|\?[^\s\"']+|\bhf_[A-Za-z0-9]{20,}|(?<=Bearer )[^\s\"']+", "", text)


def is_plain(path: str) -> bool:
    """A path that is no URL is."""
    url = URL.search(path)
    if url is None:
        return True
    rest = HUB_CHOICE.sub("", path[url.end() :]) if url[1].lower() == "hf" else path[url.end() :]
    is_web = url[1].lower() in ("http", "https")
    has_user = is_web and "@" in rest.partition("/")[0]
    has_port = is_web and re.match(r"[^/@]*:\d+/", rest)
    has_password = not has_port and re.match(r"[^/@]*:[^@]*@", rest)  # which may hold a slash
    return not (has_user or has_password or re.search(r"\?.*=", rest) or "::" in path[: url.start()])


def with_plain_urls(text: str) -> str:
    """For a message that quotes what a user has typed. Of any other URL it leaves the protocol."""
    return re.sub(rf"{URL.pattern}[^\s\"']+", lambda url: url[0] if is_plain(url[0]) else f"{url[1]}://***", text)


def check_plain_url(path: str, subject: str) -> None:
    """The message leaves the URL out."""
    if not is_plain(path):
        raise ConfigError(
            f"{subject} must be a plain URL, with no password and no ?KEY=VALUE, since it is written to logs and to "
            "the run folder. Give keys and options in the environment: AWS_ACCESS_KEY_ID, AWS_ENDPOINT_URL, HF_TOKEN, "
            "or ~/.netrc for a web server. A data set on the hub may end in ?subset=NAME&split=NAME."
        )
