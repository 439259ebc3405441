"""One commit of a model on the Hugging Face Hub, through the Hub's own client and cache.

The client takes a while to import, so this module is imported only once a name needs it.
"""

from functools import cached_property
from pathlib import Path

from huggingface_hub import (
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)

from glassformer.errors import UserError
from glassformer.phrases import Phrase
from glassformer.store.files import ADAPTER_CONFIG, ADAPTER_FILES, WEIGHT_FILES
from glassformer.store.notes import note_once

_CONFIG = "config.json"
_CONFIGS = (_CONFIG, ADAPTER_CONFIG)
_WEIGHTS = (*WEIGHT_FILES, *ADAPTER_FILES)
# A model runs without these, but as another model. They are fetched before its weights, so a
# cache that holds the weights also holds each of these that the model has.
_OPTIONAL_FILES = (
    "additional_chat_templates/tool_use.jinja",
    "chat_template.jinja",
    "generation_config.json",
    "special_tokens_map.json",
    "target_vocab.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


class Repository:
    """Every file comes from the commit that config.json came from, or an adapter's config."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision
        self.failure: UserError | None = None  # why a file that is not cached was taken as absent
        self._commit: str | None = None
        self._absent: set[str] = set()
        self._config_name = _CONFIG
        try:
            found = (try_to_load_from_cache(name, x, revision=revision) for x in _CONFIGS)
            cached = next((Path(path) for path in found if isinstance(path, str)), None)
        except errors.HFValidationError:
            raise self._no_such_model() from None
        self._pin(cached or self._download(_CONFIG) or self._download(ADAPTER_CONFIG))

    def _pin(self, config: Path | None) -> None:
        if config is None:
            raise UserError(
                "{name} is not a path or a preset, and the Hugging Face Hub has no {config} for "
                "it. Check the spelling.",
                name=self.name,
                config=_CONFIG,
            )
        self.config, self._commit = config, config.parent.name
        self._config_name = config.name

    def file(self, filename: str) -> Path | None:
        """The file, downloaded if need be, or None if the model has no such file."""
        cached = try_to_load_from_cache(self.name, filename, revision=self._commit)
        if isinstance(cached, str):
            return Path(cached)
        if cached is not None or filename in self._absent:
            return None
        if self._obstacle and self._has_cached_weights:
            # Behind some mirrors the cache does not record which files a model lacks.
            self.failure = self.failure or self._unavailable(filename, self._obstacle)
            if filename in _OPTIONAL_FILES:
                note_once(
                    Phrase(
                        "{name}: going on without a {filename}. The cache has none, and the Hub "
                        "cannot be asked whether the model does.",
                        name=self.name,
                        filename=filename,
                    )
                )
            return None
        if filename in _WEIGHTS and not self._obstacle and not self._has_cached_weights:
            for optional in _OPTIONAL_FILES:
                self.file(optional)
        return self._download(filename)

    def renew_if_withdrawn(self) -> bool:
        """Move to the newest commit if ours has no weights here and is gone from the Hub."""
        if self._has_cached_weights or not isinstance(self._obstacle, _WithdrawnError):
            return False
        del self._obstacle
        self._commit = None
        self._pin(self._download(self._config_name))
        return True

    @property
    def _has_cached_weights(self) -> bool:
        found = (try_to_load_from_cache(self.name, x, revision=self._commit) for x in _WEIGHTS)
        return any(isinstance(path, str) for path in found)

    @cached_property
    def _obstacle(self) -> Exception | None:
        """What no retry would cure: there is no network, or the Hub does not have our commit.

        This one request fails at once, where a download would retry for half a minute.
        """
        try:
            url = hf_hub_url(self.name, self._config_name, revision=self._commit or self.revision)
            found = get_hf_file_metadata(url)
        except errors.HfHubHTTPError as error:
            return _WithdrawnError() if self._commit and _is_not_found(error) else None
        except Exception as error:  # which ones, depends on the client's HTTP library
            return error
        return _WithdrawnError() if self._commit not in (None, found.commit_hash) else None

    def _download(self, filename: str) -> Path | None:
        """With the client's own retries and progress bar."""
        if self._obstacle:
            raise self._unavailable(filename, self._obstacle)
        try:
            revision = self._commit or self.revision
            path = Path(hf_hub_download(self.name, filename, revision=revision))
        except errors.GatedRepoError:
            raise UserError(
                "{name} is gated. Accept its terms at https://huggingface.co/{name}, then sign in "
                "with `hf auth login`.",
                name=self.name,
            ) from None
        except errors.RepositoryNotFoundError:
            raise self._no_such_model() from None
        except errors.RevisionNotFoundError:
            if self._commit is None and self.revision:
                raise UserError(
                    "{name} has no revision {revision!r:.80}.",
                    name=self.name,
                    revision=self.revision,
                ) from None
            raise self._unavailable(filename, _WithdrawnError()) from None
        except Exception as error:
            # The client wraps a mirror's bare 404 as it does a lost connection.
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            if _is_not_found(cause):
                self._absent.add(filename)
                return None
            is_disks_fault = isinstance(error, OSError) and error.errno
            if is_disks_fault and not isinstance(error, ConnectionError):
                raise
            raise self._unavailable(filename, cause or error) from None
        if self._commit not in (None, path.parent.name):  # a mirror may serve its newest instead
            raise self._unavailable(filename, _WithdrawnError())
        return path

    def _no_such_model(self) -> UserError:
        return UserError(
            "{name} is not a path or a preset, and the Hugging Face Hub has no such model. Check "
            "the spelling, or if it is private, sign in with `hf auth login`.",
            name=self.name,
        )

    def _unavailable(self, filename: str, cause: BaseException) -> UserError:
        if isinstance(cause, _WithdrawnError):
            return UserError(
                f"The cached copy of {self.name} lacks {filename}, and the Hugging Face Hub does "
                f"not serve its commit. Get the newest with `hf download {self.name}`."
            )
        reason = str(cause).strip().partition("\n")[0]
        return UserError(
            "{name} is not a path or a preset, and its {filename} is not in the cache and cannot "
            "be had from the Hugging Face Hub ({reason:.200}). Check the name and your "
            "connection; for a gated or private model, sign in with `hf auth login`.",
            name=self.name,
            filename=filename,
            reason=reason,
        )


class _WithdrawnError(Exception):
    """The model's history was rewritten, or a mirror keeps only the newest commit."""


def _is_not_found(error: BaseException | None) -> bool:
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404
