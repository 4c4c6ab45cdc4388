"""Ed25519 keys in text form, and signed cache entries. No error message contains any part of a secret key."""

import base64
import os
import re
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from ...errors import Error
from ..entry import CacheEntry, decode_entry
from . import SIGNING_KEY_VARIABLE

PUBLIC_KEY_PREFIX, SECRET_KEY_PREFIX = "ed25519:", "ed25519-secret:"
DOMAIN_SEPARATOR = b"bitkiln entry\n"  # so that no other message that the key signs is a valid entry


def _encode_base64(content: bytes) -> str:
    return base64.urlsafe_b64encode(content).decode().rstrip("=")


def _decode_base64(text: str) -> bytes:
    """Decode the unpadded ``text``, ignoring a key's prefix."""
    return base64.urlsafe_b64decode(text.rpartition(":")[2] + "==")


class Signer:
    """Signs entries with ``key_or_path``, which is a secret key or the path of a file that contains one."""

    def __init__(self, key_or_path: str) -> None:
        text = key_or_path
        if SECRET_KEY_PREFIX not in key_or_path:
            try:
                text = Path(key_or_path).expanduser().read_text("utf-8-sig")
            except OSError, ValueError, RuntimeError:
                text = ""
        if not re.fullmatch(rf"{SECRET_KEY_PREFIX}[\w-]{{43}}", text.strip(), re.ASCII):
            raise Error(
                f"{SIGNING_KEY_VARIABLE} is neither a key from `bitkiln cache keygen` nor the path of a readable file "
                "that contains one."
            )
        self._secret_key = Ed25519PrivateKey.from_private_bytes(_decode_base64(text.strip()))
        self.public_key = PUBLIC_KEY_PREFIX + _encode_base64(self._secret_key.public_key().public_bytes_raw())

    def sign_entry(self, entry: CacheEntry) -> bytes:
        """Return a line with the signature, followed by ``entry`` as JSON with this public key as its signer."""
        body = msgspec.json.encode(msgspec.structs.replace(entry, signer=self.public_key))
        return _encode_base64(self._secret_key.sign(DOMAIN_SEPARATOR + body)).encode() + b"\n" + body


def verify_entry(content: bytes, key: str, signer: str) -> CacheEntry:
    """Return the entry in ``content``. Raises ValueError unless ``signer`` has signed it for the action key ``key``."""
    signature, _, body = content.partition(b"\n")
    try:
        public_key = Ed25519PublicKey.from_public_bytes(_decode_base64(signer))
        public_key.verify(_decode_base64(signature.decode()), DOMAIN_SEPARATOR + body)
    except InvalidSignature, ValueError:
        raise ValueError(f"its signature is missing, or invalid for {signer}") from None
    if (entry := decode_entry(body, key)).signer != signer:
        raise ValueError(f"signer mismatch: expected {signer}, but the entry has {entry.signer!r:.80}")
    return entry


def write_new_key(path: Path) -> str:
    """Write a new secret key to ``path`` with mode 0600, and return its public key. ``path`` must not exist."""
    secret_key = SECRET_KEY_PREFIX + _encode_base64(Ed25519PrivateKey.generate().private_bytes_raw())
    path.parent.mkdir(parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(secret_key + "\n")
    return Signer(secret_key).public_key
