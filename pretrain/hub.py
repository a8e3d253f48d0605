"""Downloads files of a model repository on the Hugging Face Hub into the hub's own cache.

A name may end in a branch, tag or commit, as in `google-bert/bert-base-cased@main`. A revision that
is in the cache is never updated, and its missing files come from the same commit. So a tokenizer
and its weights belong together, and a launch whose files are all cached sends no request.
"""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import (
    constants,
    get_cached_repo_tree,
    hf_hub_download,
    list_repo_files,
    snapshot_download,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from pretrain.errors import PretrainError, SettingError, first_line
from pretrain.files import value_digest

log = logging.getLogger(__name__)

SMALL_FILES = ("*.json", "*.txt", "*.model")  # These hold the model's config and its tokenizer.
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*"]
_BUSY_STATUSES = (429, 500, 502, 503, 504)
_RETRY_SECONDS = (1, 2, 4, 8, 16, 32)
_LONGEST_WAIT_SECONDS = 300  # The hub counts requests over five minutes.


def download(
    name: str, key: str, patterns: Sequence[str], is_usable: Callable[[Path], bool]
) -> Path:
    """Return a folder with the files of `name` that match `patterns`. Its own name is the commit.

    If the hub does not supply them, the files that are already cached are used, provided that
    `is_usable` accepts their folder. Errors name `key`, the config key that `name` came from.
    """
    repository, _, revision = name.partition("@")
    with ExitStack() as stack:
        # The workers take turns, so the first one downloads and the others find its files.
        with suppress(OSError, NotImplementedError):  # The cache may be read-only, or lack locks.
            lock = Path(constants.HF_HUB_CACHE, ".locks", f"{value_digest(repository)}.lock")
            stack.enter_context(FileLock(lock))
        cached = _cached_snapshot(repository, revision or None)
        if cached is None:
            log.info("Fetching %s.", name)
        commit_or_name = cached.name if cached else revision or None
        try:
            return _with_retries(lambda: _snapshot(repository, commit_or_name, list(patterns)))
        except Exception as error:  # The client also raises its HTTP library's exception types.
            if not (cached and is_usable(cached)):
                raise _explain(error, name, key) from error
            log.warning(
                "The hub did not supply %s (%s), so only its cached files are used.",
                name,
                first_line(_http_error(error) or error),
            )
            return cached


def cached_commit(name: str) -> str | None:
    """The commit that `download` uses for `name`. It is None if `name` is a local path."""
    repository, _, revision = name.partition("@")
    folder = None if Path(name).exists() else _cached_snapshot(repository, revision or None)
    return folder.name if folder else None


def _cached_snapshot(repository: str, revision: str | None) -> Path | None:
    """The folder may hold only some files, such as the two that `AutoModel` needs."""
    with suppress(OSError, ValueError):
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=[], local_files_only=True
            )
        )
    return None


def _snapshot(repository: str, revision: str | None, patterns: list[str]) -> Path:
    wanted: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": _OTHER_FORMATS}
    folder = Path(snapshot_download(repository, revision=revision, **wanted))
    try:
        get_cached_repo_tree(repository, revision=folder.name)
    except CachedRepoTreeNotFoundError:
        # The client could not list the files. It hides that error, and returns what was cached.
        names = list_repo_files(repository, revision=folder.name)
        for name in filter_repo_objects(names, **wanted):
            hf_hub_download(repository, name, revision=folder.name)
    return folder


def _with_retries(fetch: Callable[[], Path]) -> Path:
    """The client retries the download of a file, but not the requests that list the files."""
    for seconds in _RETRY_SECONDS:
        try:
            return fetch()
        except Exception as error:
            refusal = _http_error(error)
            if refusal is None or refusal.response.status_code not in _BUSY_STATUSES:
                raise
            asked = refusal.response.headers.get("Retry-After", "")
            wait = min(int(asked), _LONGEST_WAIT_SECONDS) if asked.isdecimal() else seconds
            status = refusal.response.status_code
            log.warning("The hub answered with status %d. Trying again in %d s.", status, wait)
            time.sleep(wait)
    return fetch()


def _http_error(error: BaseException | None) -> HfHubHTTPError | None:
    """The hub's answer, which the client often wraps in an exception of another type."""
    while error is not None and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    return error


def _explain(error: Exception, name: str, key: str) -> PretrainError:
    repository, _, revision = name.partition("@")
    refusal = _http_error(error)
    if isinstance(refusal, GatedRepoError):
        return SettingError(
            key,
            f"'{repository}' is a gated model. Ask for access on its page on the hub, and set the "
            "environment variable HF_TOKEN to an access token of that account.",
        )
    if isinstance(refusal, RevisionNotFoundError) and revision:
        return SettingError(
            key, f"'{repository}' has no branch, tag or commit '{revision}'. Name one that it has."
        )
    if refusal is not None and refusal.response.status_code in _BUSY_STATUSES:
        # This is no fault of the input, so it has the exit status after which a job is requeued.
        return PretrainError(
            f"{key}: the hub is too busy to supply '{name}' (status "
            f"{refusal.response.status_code}). Try again later. Setting the environment variable "
            "HF_TOKEN to an access token raises the hub's limit on requests."
        )
    return SettingError(
        key,
        f"'{name}' is not a local folder, and the hub did not supply it "
        f"({first_line(refusal or error)}). Check the name. A private model needs an access token "
        "in the environment variable HF_TOKEN. If this machine has no internet access, run "
        "'pretrain prepare' on one that has.",
    )
