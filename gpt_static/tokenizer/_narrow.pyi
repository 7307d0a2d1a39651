from collections.abc import Iterable

from gpt_static.tokenizer.spec import Ids

def join(capsules: Iterable[object], ids: Ids) -> None: ...
