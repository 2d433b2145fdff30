"""Loading the settings: flags over the environment over TOML files, all checked before anything starts."""

import logging
import os
import re
import tomllib
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from prefixwatch._config import Config, SetupError
from prefixwatch._text.strings import visible

log = logging.getLogger(__name__)

_PREFIX = "PREFIXWATCH_"
_ADD_UP = ("overrides", "models")
# Other empty variables count as not set. These would then open the proxy, as when a secret fails to arrive.
_NEVER_EMPTY = {
    "client_tokens": "Give it a JSON list, or unset it to let every client in",
    "admin_token": "Give it a value, or unset it",
}
_SET_BY_KUBERNETES = re.compile("_PORT|_SERVICE_")  # for a Service of our name
_MAY_HOLD_SECRETS = re.compile(r"secret|token$|^client_tokens|^teams|redis|^upstreams\.[^.]+$|tls\.key$")


def load_config(*files: Path, **flags: object) -> Config:
    tables = [(file, _read(file)) for file in files]
    from_files = reduce(_merged, [table for _, table in tables], dict[str, Any]())
    _check_variables()
    try:
        return _from_sources({name: value for name, value in flags.items() if value is not None}, from_files)
    except SettingsError as error:
        table = str(error).split('"')[1].upper()
        raise SetupError(f'{_PREFIX}{table}: a list or a table must be JSON, such as ["a", "b"]') from None
    except ValidationError as error:
        problem = error.errors()[0]
        holders = [file for file, table in tables if _holds(table, problem["loc"], problem["input"])]
        source = f"{holders[-1]}: " if holders and len(files) > 1 else ""
        raise SetupError(visible(source + _in_words(problem))) from None


def _read(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SetupError(f"{file}: {getattr(error, 'strerror', None) or error}") from None


def _merged(earlier: dict[str, Any], later: dict[str, Any], adding: tuple[str, ...] = _ADD_UP) -> dict[str, Any]:
    """Later values win. Tables are merged key by key, and the lists that `adding` names are joined."""
    merged = earlier | later
    for name in earlier.keys() & later.keys():
        old, new = earlier[name], later[name]
        if isinstance(old, dict) and isinstance(new, dict):
            merged[name] = _merged(old, new, ())
        elif name in adding and isinstance(new, list):
            merged[name] = old + new if isinstance(old, list) else old  # which is then reported as no list
    return merged


def _from_sources(flags: dict[str, Any], from_files: dict[str, Any]) -> Config:
    """Merge the flags, the environment and the files. `Config` itself holds just what it is given."""

    class Settings(Config, BaseSettings):
        model_config = SettingsConfigDict(
            env_prefix=_PREFIX, env_nested_delimiter="__", env_ignore_empty=True, case_sensitive=True
        )

        @classmethod
        def settings_customise_sources(cls, *_: object, **__: object) -> tuple[PydanticBaseSettingsSource, ...]:
            environment = EnvSettingsSource(cls, case_sensitive=False)
            return InitSettingsSource(cls, flags), environment, InitSettingsSource(cls, from_files)

    settings = Settings()
    return Config.model_construct(settings.model_fields_set, **dict(settings))


def _check_variables() -> None:
    """Reject or report the environment variables that cannot be settings.

    A name with `__` is surely meant as a setting. Another may be the user's own, such as PREFIXWATCH_URL.
    """
    for name, value in os.environ.items():
        setting, nested, _ = name.removeprefix(_PREFIX).lower().partition("__")
        if name.startswith(_PREFIX) and setting in _NEVER_EMPTY and not value:
            raise SetupError(f"{name} is empty. {_NEVER_EMPTY[setting]}")
        if name.startswith(_PREFIX) and setting not in Config.model_fields and not _SET_BY_KUBERNETES.search(name):
            if nested:
                raise SetupError(f"{name}: unknown setting")
            log.warning("%s is not a setting, and has no effect", visible(name))


def _holds(table: object, place: Sequence[int | str], value: object) -> bool:
    """Whether a file has this value at this place. Any entry of a list counts, since merging may have moved it."""
    if not place:
        return table == value
    if isinstance(table, list):
        return any(_holds(entry, place[1:], value) for entry in table)
    return isinstance(table, dict) and place[0] in table and _holds(table[place[0]], place[1:], value)


def _in_words(problem: ErrorDetails) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return f"{key}: unknown setting"
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] not in ("value_error", "missing") and not _MAY_HOLD_SECRETS.search(key):
        message += f", not {problem['input']!r}"
    return f"{key}: {message}" if key else message
