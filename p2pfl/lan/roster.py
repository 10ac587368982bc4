"""Who may take part: a private key file on each machine, and one public roster that all share."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

import tomli_w
import zmq
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import AfterValidator, Field, ValidationError, model_validator
from zmq.utils import z85

from p2pfl.config.loading import explain, read_toml
from p2pfl.config.section import Section
from p2pfl.errors import BadInput
from p2pfl.runtime.transport import Peer

FORMAT = 1
MAX_MEMBERS = 256
_ADDRESS = re.compile(r"(?P<host>\[[0-9a-f:.]+\]|[a-z0-9]([a-z0-9_.-]*[a-z0-9])?)(:(?P<port>[0-9]{1,5}))?")


def split_address(address: str) -> tuple[str, int]:
    """The port is 0 if there is none."""
    match = _ADDRESS.fullmatch(address.strip().lower())
    if not match or int(match["port"] or 0) > 65535:
        raise ValueError(f"{address!r:.80} is not HOST:PORT, such as 192.168.1.7:7700")
    if match["host"] in ("0.0.0.0", "[::]"):
        raise ValueError(f"{match['host']} names no machine; give the address at which the others reach it")
    return match["host"], int(match["port"] or 0)


def interface(host: str) -> str:
    """What to listen on. On its own machine a host's name often means loopback, so a name means all."""
    try:
        ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return "127.0.0.1" if host == "localhost" else "0.0.0.0"
    return host


def _address(address: str) -> str:
    host, port = split_address(address)
    if not port:
        raise ValueError(f"{address!r} has no port; write {host}:7700, for example")
    return f"{host}:{port}"


def _name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name):
        raise ValueError(f"{name!r:.80} is not a name of up to 64 letters, digits, dots and hyphens")
    return name


def _key(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{64}", text.strip().lower()):
        raise ValueError("a key is 64 hexadecimal digits; copy it again, whole")
    return text.strip().lower()


def _format(number: int) -> int:
    if number > FORMAT:
        raise ValueError(f"format {number} is from a later p2pfl; upgrade to read it")
    return number


Name = Annotated[str, AfterValidator(_name)]
Hex = Annotated[str, AfterValidator(_key)]
Format = Annotated[int, AfterValidator(_format)]


class Member(Section):
    format: Format = FORMAT
    """In each entry, because a roster is made by appending entries."""
    name: Name
    address: Annotated[str, AfterValidator(_address)]
    key: Hex
    """The public CURVE key, which every connection is checked against."""
    signing_key: Hex
    """The public Ed25519 key, for what a secure sum's receiver relays."""

    @property
    def peer(self) -> Peer:
        return Peer(f"tcp://{self.address}", z85.encode(bytes.fromhex(self.key)))

    @property
    def entry(self) -> str:
        """It starts with an empty line, in case the roster's last line has no end."""
        return f"\n[[node]]\n{tomli_w.dumps(self.model_dump())}"


class Key(Section):
    format: Format = FORMAT
    name: Name
    secret: Hex = Field(repr=False)
    signing_secret: Hex = Field(repr=False)

    @classmethod
    def generate(cls, name: str) -> Self:
        return parsed(
            cls, {"name": name, "secret": os.urandom(32).hex(), "signing_secret": os.urandom(32).hex()}
        )

    @property
    def curve(self) -> bytes:
        return z85.encode(bytes.fromhex(self.secret))

    @property
    def signer(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(self.signing_secret))

    @property
    def public(self) -> dict[str, str]:
        return {
            "key": z85.decode(zmq.curve_public(self.curve)).hex(),
            "signing_key": self.signer.public_key().public_bytes_raw().hex(),
        }

    def member(self, address: str) -> Member:
        return parsed(Member, {"name": self.name, "address": address, **self.public})

    def write(self, path: Path) -> None:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except FileExistsError:
            raise BadInput(f"{path} exists, and a key is never overwritten; choose another name") from None
        with os.fdopen(descriptor, "wb") as file:
            file.write(b"# Private: this file never leaves its machine.\n")
            tomli_w.dump(self.model_dump(), file)


class _Roster(Section):
    node: list[Member] = Field(min_length=1, max_length=MAX_MEMBERS)

    @model_validator(mode="after")
    def _each_once(self) -> Self:
        for field in ("name", "address", "key", "signing_key"):
            first: dict[str, Member] = {}
            for member in self.node:
                if (earlier := first.setdefault(getattr(member, field).casefold(), member)) is not member:
                    raise ValueError(f"{earlier.name} and {member.name} have the same {field}; remove one")
        return self


def parsed[Parsed: Section](kind: type[Parsed], tables: Any, path: Path | None = None) -> Parsed:
    try:
        return kind.model_validate(tables)
    except ValidationError as error:
        missing = next((each["loc"] for each in error.errors() if each["type"] == "missing"), None)
        problem = f"{'.'.join(map(str, missing))} is missing" if missing else explain(error)
        raise BadInput(f"{path}: {problem}" if path else problem) from None


def read_roster(path: Path) -> list[Member]:
    return parsed(_Roster, read_toml(path), path).node


def read_key(path: Path) -> Key:
    return parsed(Key, read_toml(path), path)


def place_of(key: Key, roster: list[Member]) -> int:
    """The key decides who a node is; its name is only for people."""
    public = key.public
    for node, member in enumerate(roster):
        if (member.key, member.signing_key) == (public["key"], public["signing_key"]):
            return node
    if any(member.name.casefold() == key.name.casefold() for member in roster):
        raise BadInput(f"the roster has another key for {key.name}; use the entry that came with this key")
    raise BadInput(f"{key.name} is not on the roster; append the entry that `p2pfl keygen` printed")
