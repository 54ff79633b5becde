"""faltung's own format: safetensors, with a versioned and checksummed description as metadata."""

import json
import zlib
from collections.abc import Callable, Mapping
from typing import IO, Any

from faltung import _ops
from faltung._capture import frozen
from faltung._io import safetensors
from faltung._io.decode import TOO_DEEP, Decoder
from faltung._io.encode import Encoder
from faltung._io.reading import BadFile, LoadOptions

VERSION = 1
_KEYS = _VERSION, _DESCRIPTION, _CHECKSUMS = (
    "faltung.version",
    "faltung.description",
    "faltung.checksums",
)


def writer(obj: object) -> Callable[[IO[bytes]], None]:
    """A function that writes `obj` to an empty file. What cannot be saved is refused before."""
    if isinstance(obj, frozen.Frozen):
        return obj._write
    encoder = Encoder()
    description = json.dumps(
        encoder.describe(obj), separators=(",", ":"), allow_nan=False, default=encoder.final_name
    )
    own_checksum = zlib.crc32(description.encode())

    def metadata(checksums: Mapping[str, int]) -> dict[str, str]:
        listed = [own_checksum, *(checksums[name] for name in sorted(checksums))]
        return {
            _VERSION: str(VERSION),
            _CHECKSUMS: " ".join(f"{checksum:08x}" for checksum in listed),
            _DESCRIPTION: description,
        }

    return lambda file: safetensors.write(file, encoder.arrays, metadata)


def read(file: IO[bytes], options: LoadOptions) -> Any:
    """What `save` wrote, or the tensors of any other safetensors file as a dict."""
    start = file.tell()
    reader = safetensors.Reader(file)
    if frozen.VERSION_KEY in reader.metadata:
        file.seek(start)
        try:
            return frozen.from_bytes(file.read(), options.place(_ops.empty(0)).device)
        except (ValueError, TypeError, IndexError, NotImplementedError) as error:
            raise BadFile(str(error)) from None
    try:
        if reader.metadata.keys().isdisjoint(_KEYS):
            return {name: options.place(reader.tensor(name)) for name in reader.entries}
        return Decoder(reader, options).build(_checked_description(reader))
    except RecursionError:
        raise BadFile(TOO_DEEP) from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise BadFile(f"it is corrupt: its contents make no sense ({error!r:.300})") from error


def _checked_description(reader: safetensors.Reader) -> Any:
    version = int(reader.metadata[_VERSION])
    if version > VERSION:
        raise BadFile(
            f"it has format version {version}, which is newer than this faltung's {VERSION}; "
            "upgrade faltung"
        )
    if version < 1:
        raise BadFile(f"it is corrupt: there is no format version {version}")
    description = reader.metadata[_DESCRIPTION]
    own_checksum, *checksums = (int(text, 16) for text in reader.metadata[_CHECKSUMS].split())
    if zlib.crc32(description.encode()) != own_checksum:
        raise BadFile("it is corrupt: the checksum of its description does not match")
    if len(checksums) != len(reader.entries):
        raise BadFile(f"it is corrupt: it has {len(reader.entries)} tensors, not {len(checksums)}")
    reader.checksums = dict(zip(sorted(reader.entries), checksums, strict=True))
    return json.loads(description)
