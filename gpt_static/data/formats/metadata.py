"""What `prepare` records about a dataset, as named pieces of bytes that any token format can carry."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from gpt_static.errors import InputError
from gpt_static.tokenizer.spec import TokenizerSpec

VERSION = 1
KEY = "gpt_static"


@dataclass(frozen=True)
class Metadata:
    tokenizer: TokenizerSpec | None
    largest_id: int
    fingerprint: str

    def to_pieces(self) -> dict[str, bytes]:
        """A JSON record under `KEY`, and each of the tokenizer's files under `KEY.NAME`."""
        record = {
            "version": VERSION,
            "tokenizer": self.tokenizer.to_record() if self.tokenizer else None,
            "largest_id": self.largest_id,
            "fingerprint": self.fingerprint,
        }
        files = self.tokenizer.files if self.tokenizer else {}
        return {KEY: json.dumps(record).encode()} | {f"{KEY}.{name}": content for name, content in files.items()}

    @classmethod
    def from_pieces(cls, pieces: Mapping[str, bytes], source: str) -> "Metadata":
        try:
            record = json.loads(pieces[KEY])
            if record["version"] > VERSION:
                raise InputError(
                    f"{source} has metadata version {record['version']}, and this gpt-static reads up to {VERSION}. "
                    "Upgrade gpt-static, or prepare the text again."
                )
            tokenizer = None
            if record["tokenizer"] is not None:
                tokenizer = TokenizerSpec.from_record(record["tokenizer"], lambda name: pieces[f"{KEY}.{name}"])
            return cls(tokenizer, int(record["largest_id"]), str(record["fingerprint"]))
        except InputError:
            raise
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{source} has damaged metadata ({error!r}). Prepare the text again.") from None
