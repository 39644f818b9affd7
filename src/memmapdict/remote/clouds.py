"""How S3, Google Cloud Storage and Azure differ: their options, addresses and credentials."""

from __future__ import annotations

import configparser
import contextlib
import importlib.util
import json
import os
import re
import time
from collections.abc import Mapping
from typing import Any, ClassVar
from urllib.parse import quote

from memmapdict.remote.links import Link
from memmapdict.remote.options import is_on


class Cloud:
    """One bucket's settings. Its address is fixed at once. Keys in the environment are read where it is used."""

    #: What obstore allows before an option's name, and the environment has before it. The longest is first.
    prefixes: ClassVar[tuple[str, ...]]
    #: Other spellings, fsspec's among them, and obstore's own.
    spellings: ClassVar[dict[str, str]]
    #: What the headers of an object's metadata start with.
    metadata: ClassVar[str]
    advice: ClassVar[str]
    #: The bucket's URL.
    address: str

    def __init__(self, bucket: str, options: dict[str, Any]) -> None:
        #: A function that gives credentials, fixed ones, or the name of a profile for boto3.
        self.provider: Any = options.pop("credential_provider", None)
        if not (self.provider is None or callable(self.provider)):
            raise TypeError("storage_options: 'credential_provider' must be a function")
        for group in ("client_kwargs", "client_options"):
            if not isinstance(inner := options.pop(group, {}), Mapping):
                raise TypeError(f"storage_options: {group!r} must be a dict")
            options = {**inner, **options}
        #: For obstore.
        self.config: dict[str, str] = {}
        for name, value in options.items():
            if not isinstance(value, str | int | os.PathLike | Mapping | None):
                raise TypeError(f"storage_options: {name!r} must be a str, not {type(value).__name__}")
            if value is not None:
                text = json.dumps(value) if isinstance(value, Mapping | bool) else str(value)
                self.config[self._plain(str(name))] = text
        self.config.pop("allow_http", None)  # the endpoint says so
        self.settle(bucket)
        if not re.fullmatch(r"https?://[^@?#/\s]+(/[^@?#\s]*)?", self.address) or not self.address.isascii():
            raise ValueError("the endpoint must start with https:// or http://, and have no login and no query")

    def settle(self, bucket: str) -> None:
        """Completes `config`, and sets `address`."""
        raise NotImplementedError

    def check_credentials(self, place: str) -> None:
        """Raises if there can be none."""

    def unsigned_link(self, key: str) -> Link | None:
        """None if a URL must be signed."""
        return Link(self.url_of(key), []) if self.is_public else None

    @property
    def is_public(self) -> bool:
        return is_on("anon", self.setting("skip_signature"))

    def url_of(self, key: str) -> str:
        return f"{self.address}/{quote(key)}"

    def setting(self, name: str) -> str:
        """From the options, or else from the environment."""
        if name in self.config:
            return self.config[name]
        start = self.prefixes[-1].upper()
        found = (os.environ[each] for each in os.environ if each.startswith(start) and self._plain(each) == name)
        return next(filter(None, found), "")

    def _plain(self, name: str) -> str:
        name = name.lower()
        name = next((name.removeprefix(prefix) for prefix in self.prefixes if name.startswith(prefix)), name)
        return self.spellings.get(name, name)


class Amazon(Cloud):
    prefixes = ("aws_",)
    spellings: ClassVar = {
        "anon": "skip_signature",
        "key": "access_key_id",
        "secret": "secret_access_key",
        "token": "session_token",
        "endpoint_url": "endpoint",
        "region_name": "region",
        "profile_name": "profile",
        "requester_pays": "request_payer",
    }
    metadata = "x-amz-meta-"
    advice = (
        "Check the keys, in storage_options or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and what they may do. "
        "For a public bucket, give {'anon': True}."
    )

    def settle(self, bucket: str) -> None:
        config = self.config
        profile = self._choose_credentials()
        endpoint = (
            config.pop("endpoint_url_s3", "")
            or config.get("endpoint")
            or self.setting("endpoint_url_s3")
            or self.setting("endpoint")
            or profile.get("endpoint_url", "")
        ).rstrip("/")
        region = config.get("region") or config.get("default_region") or self.setting("region")
        config["region"] = region = region or self.setting("default_region") or profile.get("region", "us-east-1")
        is_virtual = is_on("virtual_hosted_style_request", self.setting("virtual_hosted_style_request"))
        if endpoint:
            config["endpoint"] = config["aws_endpoint_url_s3"] = endpoint  # in the environment, the second would win
            self.address = endpoint if is_virtual else f"{endpoint}/{bucket}"
        else:
            host = f"s3.{region}.amazonaws.com"
            self.address = f"https://{bucket}.{host}" if is_virtual else f"https://{host}/{bucket}"

    def check_credentials(self, place: str) -> None:
        if isinstance(self.provider, str) and not importlib.util.find_spec("boto3"):
            raise ImportError(f"{place}: the AWS profile {self.provider or 'default'!r} needs boto3: pip install boto3")
        if self.provider is None and not self._has_a_source() and self._metadata_is_off():
            raise PermissionError(
                f"{place}: there are no credentials, and AWS_EC2_METADATA_DISABLED is set. {self.advice}"
            )

    def _metadata_is_off(self) -> bool:
        return os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"

    def _has_a_source(self) -> bool:
        """Whether obstore finds credentials before it comes to the machine's metadata service."""
        has = self.setting
        return self.is_public or bool(
            has("access_key_id")
            or has("secret_access_key")
            or (has("web_identity_token_file") and has("role_arn"))
            or has("container_credentials_relative_uri")
            or (has("container_credentials_full_uri") and has("container_authorization_token_file"))
        )

    def _choose_credentials(self) -> Mapping[str, str]:
        """Gives the settings of the profile, if one is used."""
        config = self.config
        name = config.pop("profile", "")
        if ("access_key_id" in config) != ("secret_access_key" in config):
            raise ValueError("storage_options: give both 'access_key_id' and 'secret_access_key', or neither")
        if self.provider is not None or self.is_public:
            return {}
        if "access_key_id" in config:
            if "session_token" not in config and self.setting("session_token"):
                # obstore would add the environment's token, which is that of other keys.
                keys = {each: config[each] for each in ("access_key_id", "secret_access_key")}
                self.provider = {**keys, "token": None, "expires_at": None}
            return {}
        if not name and self._has_a_source():
            return {}
        name = name or os.environ.get("AWS_PROFILE", "")
        files = [
            os.path.expanduser(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config")),
            os.path.expanduser(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")),
        ]
        parser = configparser.RawConfigParser(strict=False)
        with contextlib.suppress(configparser.Error, UnicodeError):
            parser.read(files)
        sections = [each for each in (f"profile {name or 'default'}", name or "default") if each in parser]
        profile = {key: value for section in sections for key, value in parser[section].items()}
        if name or any(re.match("aws_access_key_id|sso_|role_arn|credential_process|login_", key) for key in profile):
            self.provider = name
        return profile


class Google(Cloud):
    prefixes = ("google_",)
    spellings: ClassVar = {
        "anon": "skip_signature",
        "endpoint": "base_url",
        "endpoint_url": "base_url",
        "service_account_path": "service_account",
    }
    metadata = "x-goog-meta-"
    advice = (
        "Check 'service_account' in storage_options, or GOOGLE_APPLICATION_CREDENTIALS, and what that account may do. "
        "For a public bucket, give {'anon': True}."
    )

    def settle(self, bucket: str) -> None:
        config = self.config
        config.pop("project", None)  # gcsfs needs it only to make buckets
        token = config.pop("token", "google_default")
        if token == "anon":
            config["skip_signature"] = "true"
        elif token.startswith("{"):
            config["service_account_key"] = token
        elif token.endswith(".json") or os.path.isfile(token):
            config["application_credentials"] = token
        elif token not in ("google_default", "cloud"):
            config["bearer_token"] = token
        config["base_url"] = (self.setting("base_url") or "https://storage.googleapis.com").rstrip("/")
        self.address = f"{config['base_url']}/{bucket}"

    def unsigned_link(self, key: str) -> Link | None:
        """A token cannot sign."""
        if self.is_public or not (self.provider or self.setting("bearer_token")):
            return super().unsigned_link(key)
        token = self._provided_token() if self.provider else self.setting("bearer_token")
        return Link(self.url_of(key), [_bearer(token)], may_expire=bool(self.provider))

    _token: tuple[str, float] = "", 0.0

    def _provided_token(self) -> str:
        """It is asked for at most once a second, however many files there are."""
        if not self._token[0] or abs(time.time() - self._token[1]) > 1:
            self._token = self.provider()["token"], time.time()
        return self._token[0]


class Azure(Cloud):
    prefixes = ("azure_storage_", "azure_")
    spellings: ClassVar = {
        "anon": "skip_signature",
        "access_key": "account_key",
        "master_key": "account_key",
        "sas_token": "sas_key",
        "bearer_token": "token",
        "endpoint_url": "endpoint",
    }
    metadata = "x-ms-meta-"
    advice = (
        "Check 'account_key' or 'sas_token' in storage_options, or the AZURE_* variables, and what they may do. "
        "For a public container, give {'anon': True}."
    )

    def settle(self, bucket: str) -> None:
        config = self.config
        names = {"AccountName": "account_name", "AccountKey": "account_key", "SharedAccessSignature": "sas_key"}
        connection = config.pop("connection_string", "") or ("" if config else self.setting("connection_string"))
        for name, _, value in (part.partition("=") for part in connection.split(";")):
            if option := {**names, "BlobEndpoint": "endpoint"}.get(name):
                config.setdefault(option, value)
        if is_on("use_emulator", self.setting("use_emulator")):
            raise ValueError("storage_options: for an emulator, give its 'endpoint', 'account_name' and 'account_key'")
        if not (account := self.setting("account_name")):
            raise ValueError("az:// needs 'account_name' in storage_options, or AZURE_STORAGE_ACCOUNT_NAME")
        config["account_name"] = account
        config["endpoint"] = (self.setting("endpoint") or f"https://{account}.blob.core.windows.net").rstrip("/")
        self.address = f"{config['endpoint']}/{bucket}"

    def unsigned_link(self, key: str) -> Link | None:
        """A shared access signature cannot sign, and a token may have no right to."""
        version = "x-ms-version: 2023-11-03"  # without one, a public container answers as in 2009
        if self.is_public:
            return Link(self.url_of(key), [version])
        if self.provider is None and (token := self.setting("token")):
            return Link(self.url_of(key), [version, _bearer(token)])
        if self.provider is None and (signature := self.setting("sas_key")) and not self.setting("account_key"):
            return Link(f"{self.url_of(key)}?{quote(signature.strip().lstrip('?'), safe='%&=+')}", [version])
        return None


def _bearer(token: str) -> str:
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("storage_options: a token must be one line of ASCII")
    return f"Authorization: Bearer {token}"


CLOUDS: dict[str, type[Cloud]] = {"s3": Amazon, "gs": Google, "az": Azure}
