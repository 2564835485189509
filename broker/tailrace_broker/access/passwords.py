"""Salted scrypt hashes of passwords."""

import hashlib
import hmac
import os
import unicodedata

from attrs import field, frozen

MAX_PASSWORD_BYTES = 1024
_SALT_BYTES = 16
_DIGEST_BYTES = 32
# Bounds what a hash in the users file can make the broker spend: memory, times the passes over it.
_MAX_WORK_BYTES = 256 << 20


def encode_password(password: str) -> bytes:
    """Return the bytes to hash, or raise `ValueError`, whose message never holds the password."""
    if not password:
        raise ValueError("the password is empty")
    # SASL/PLAIN cannot carry a NUL, and scrypt ignores those at the end.
    if "\0" in password:
        raise ValueError("the password holds a NUL character")
    encoded = password[: MAX_PASSWORD_BYTES + 1].encode(errors="ignore")
    if len(encoded) > MAX_PASSWORD_BYTES:
        raise ValueError(f"the password is longer than {MAX_PASSWORD_BYTES} bytes")
    if encoded.decode() != password:
        raise ValueError("the password is not valid UTF-8")
    # Keyboards differ in how they compose an accented letter.
    return unicodedata.normalize("NFC", password).encode()


@frozen
class PasswordHash:
    """A digest with the parameters that made it, so that later hashes can cost more."""

    salt: bytes = field(repr=False)
    digest: bytes = field(repr=False)
    cost: int = 1 << 14
    block_size: int = 8
    passes: int = 1

    @classmethod
    def of(cls, password: bytes) -> "PasswordHash":
        blank = cls.decoy()
        return cls(blank.salt, blank._derive(password))

    @classmethod
    def decoy(cls) -> "PasswordHash":
        """A hash that no password matches, and that takes as long to try as a real one."""
        return cls(os.urandom(_SALT_BYTES), os.urandom(_DIGEST_BYTES))

    @classmethod
    def parse(cls, text: str) -> "PasswordHash":
        """The inverse of `as_text`. Raises `ValueError`."""
        try:
            scheme, *numbers, salt, digest = text.split("$")
            cost, block_size, passes = map(int, numbers)
            parsed = cls(bytes.fromhex(salt), bytes.fromhex(digest), cost, block_size, passes)
        except ValueError:
            raise ValueError("a password hash is malformed") from None
        if not (
            scheme == "scrypt"
            and len(parsed.digest) == _DIGEST_BYTES
            and min(cost - 1, block_size, passes) > 0
            and cost.bit_count() == 1
            and cost.bit_length() <= 16 * block_size
            and 128 * cost * block_size * passes <= _MAX_WORK_BYTES
        ):
            raise ValueError("a password hash has parameters that are not supported")
        return parsed

    def as_text(self) -> str:
        parts = self.cost, self.block_size, self.passes, self.salt.hex(), self.digest.hex()
        return "$".join(map(str, ("scrypt", *parts)))

    def matches(self, password: bytes) -> bool:
        """Slow by design. It releases the GIL, so a worker thread can run it."""
        return hmac.compare_digest(self._derive(password), self.digest)

    def _derive(self, password: bytes) -> bytes:
        return hashlib.scrypt(
            password,
            salt=self.salt,
            n=self.cost,
            r=self.block_size,
            p=self.passes,
            maxmem=4 * _MAX_WORK_BYTES,
            dklen=_DIGEST_BYTES,
        )
