"""Downloads models from the Hugging Face Hub into the client's cache, and uploads exports to it.

A name may end in a branch, tag or commit, as in `google-bert/bert-base-cased@main`. A revision that
is in the cache is never updated, and its missing files come from the same commit. So a tokenizer
and its weights belong together, and a launch whose files are all cached sends no request.
"""

import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    constants,
    get_cached_repo_tree,
    get_token,
    hf_hub_download,
    list_repo_files,
    snapshot_download,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import filter_repo_objects, validate_repo_id  # type: ignore[attr-defined]

from pretrain.errors import DiskError, InputError, PretrainError, SettingError, first_line
from pretrain.files import explaining_disk_errors, value_digest

log = logging.getLogger(__name__)

SMALL_FILES = ("*.json", "*.txt", "*.model")  # These hold the model's config and its tokenizer.
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*"]
_BUSY_STATUSES = (429, 500, 502, 503, 504)
# The libraries load these files as a part of a repository's model, or an export has them.
_MODEL_FILE = re.compile(
    r"""(generator/|\d+_[A-Z]\w+/|onnx/|openvino/|coreml/.*/)*
    ( [^/]+\.(safetensors|onnx|onnx_data|gguf|tflite|mlmodel|model) | [^/]+\.index\.json
    | (pytorch|adapter|tf|flax|rust|openvino)_model[^/]* | vocab\.(txt|json) | merges\.txt
    | (tokenizer_|generation_|adapter_|sentence_\w+_)?config\.json | config_sentence_\w+\.json
    | (tokenizer|added_tokens|special_tokens_map|modules|best)\.json | training-curves\.png
    | (modeling|configuration|tokenization)\w*\.py )""",
    re.VERBOSE,
)


def download(
    name: str, key: str, patterns: Sequence[str], is_usable: Callable[[Path], bool]
) -> Path:
    """Return a folder with the files of `name` that match `patterns`. Its name is the commit.

    Under HF_HUB_OFFLINE, the files that are already cached are used, provided that `is_usable`
    accepts their folder. Errors name `key`, the config key that `name` came from.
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
            with explaining_disk_errors(Path(constants.HF_HUB_CACHE)):
                return _snapshot(repository, commit_or_name, list(patterns))
        except Exception as error:  # The client also raises its HTTP library's exception types.
            if isinstance(error, DiskError) and os.access(constants.HF_HUB_CACHE, os.W_OK):
                raise  # A read-only cache may have all that is needed, but a full one does not.
            if _is_busy(error) or not (cached and is_usable(cached)):
                raise _explain(error, name, key) from error
            if constants.HF_HUB_OFFLINE:
                return cached
            raise SettingError(
                key,
                f"the cache may lack files of '{name}', such as those that say how it pools, and "
                f"they could not be fetched ({first_line(_http_error(error) or error)}). Try "
                "again, or set the environment variable HF_HUB_OFFLINE=1 to use what is cached.",
            ) from error


def cached_commit(name: str) -> str | None:
    """The commit that `download` uses for `name`. It is None if `name` is a local path."""
    repository, _, revision = name.partition("@")
    folder = None if Path(name).exists() else _cached_snapshot(repository, revision or None)
    return folder.name if folder else None


def is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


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
    try:
        folder = Path(snapshot_download(repository, revision=revision, **wanted))
    except Exception as error:
        if is_commit(revision) or not _is_busy(error):
            raise
        # The client retries every request but the one that turns a branch into a commit. The
        # request for a file does that too.
        with suppress(RemoteEntryNotFoundError):
            path = hf_hub_download(repository, "config.json", revision=revision)
            revision = Path(path).parent.name
        folder = Path(snapshot_download(repository, revision=revision, **wanted))
    try:
        get_cached_repo_tree(repository, revision=folder.name)
    except CachedRepoTreeNotFoundError:
        # The client could not list the files. It hides that error, and returns what was cached.
        names = list_repo_files(repository, revision=folder.name)
        for name in filter_repo_objects(names, **wanted):
            hf_hub_download(repository, name, revision=folder.name)
    return folder


def _is_busy(error: Exception) -> bool:
    refusal = _http_error(error)
    return refusal is not None and refusal.response.status_code in _BUSY_STATUSES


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
    if refusal and _is_busy(refusal):
        # This is no fault of the input, so it has the exit status after which a job is requeued.
        return PretrainError(
            f"{key}: the hub is too busy to supply '{name}' (status "
            f"{refusal.response.status_code}). Try again later. Setting the environment variable "
            "HF_TOKEN to an access token raises the hub's limit on requests. If all the files are "
            "cached, set HF_HUB_OFFLINE=1."
        )
    return SettingError(
        key,
        f"'{name}' is not a local folder, and the hub did not supply it "
        f"({first_line(refusal or error)}). Check the name. A private model needs an access token "
        "in the environment variable HF_TOKEN. If this machine has no internet access, run "
        "'pretrain prepare' on one that has.",
    )


def open_repository(name: str, is_public: bool) -> str:
    """Create the repository unless it exists, and return its name with that of its owner."""
    try:
        validate_repo_id(name)
    except HFValidationError as error:
        raise InputError(
            f"--push-to-hub: '{name}' is not the name of a repository. Write it as OWNER/MODEL, "
            "with letters, digits, -, _ and . only."
        ) from error
    if not get_token():
        raise InputError(
            "--push-to-hub: you are not logged in to the hub. Run 'hf auth login', or set the "
            "environment variable HF_TOKEN to an access token that may write."
        )
    with _explaining_push_failures(name, "Nothing was exported. Run the same command again."):
        api = HfApi()
        name = api.create_repo(name, private=not is_public, exist_ok=True).repo_id
        is_allowed = is_public or api.model_info(name).private
    if not is_allowed:
        raise InputError(
            f"--push-to-hub: '{name}' exists and is public, so nothing was uploaded. Add --public "
            "to publish the model, or name another repository."
        )
    return name


def upload(folder: Path, name: str, message: str) -> str:
    """Replace the repository's model in one commit. Return what happened, and who can see it."""
    api = HfApi()
    files = {str(p.relative_to(folder)): p for p in sorted(folder.rglob("*")) if p.is_file()}
    remedy = "The export is complete. To push it, run the command again with another folder."
    with _explaining_push_failures(name, remedy):
        before = api.model_info(name)
        existing = api.list_repo_files(name, revision=before.sha)
        stale = [path for path in existing if path not in files and _MODEL_FILE.fullmatch(path)]
        changes: list[CommitOperation] = [CommitOperationDelete(path) for path in stale]
        changes += [CommitOperationAdd(*file) for file in files.items()]
        api.create_commit(name, changes, commit_message=message, parent_commit=before.sha)
    visibility = "private" if before.private else "public"
    removed = f" Removed the earlier model's {', '.join(stale)}." if stale else ""
    return f"Pushed it to {api.endpoint}/{name}, which is {visibility}.{removed}"


@contextmanager
def _explaining_push_failures(name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client also raises its HTTP library's exception types.
        refusal = error if isinstance(error, HfHubHTTPError) else None
        cause = (refusal and refusal.server_message) or first_line(error)
        if refusal and refusal.response.status_code in (401, 403):
            raise InputError(
                f"--push-to-hub: the hub does not let you write to '{name}' "
                f"({cause}). Check the owner's name, and log "
                f"in with an access token that may write there. {remedy}"
            ) from error
        raise PretrainError(
            f"--push-to-hub: pushing to '{name}' failed ({cause}). {remedy}"
        ) from error
