"""Time greedy generation beside transformers'. The two take turns; nothing else should be running."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

PEER = Path(__file__).parents[2] / ".venv-transformers" / "bin" / "python"
SENTENCE = " The quick brown fox jumps over the lazy dog."  # Ten of GPT-2's tokens.


def ours(name: str, tokens: int) -> Callable[[str], str]:
    from gpt_static.inference.model import load

    model = load(name, device="cpu")
    return lambda prompt: model.generate(prompt, max_new_tokens=tokens)


def theirs(name: str, tokens: int) -> Callable[[str], str]:
    transformers = import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()

    def generate(prompt: str) -> str:
        inputs = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=tokens, pad_token_id=tokenizer.eos_token_id)
        return str(tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))

    return generate


def serve(generate: Callable[[str], str]) -> None:
    """Answer each line of input with the seconds that it took, and the text."""
    for line in sys.stdin:
        started = time.perf_counter()
        text = generate(json.loads(line))
        print(json.dumps([time.perf_counter() - started, text]), flush=True)


def ask(server: "subprocess.Popen[str]", prompt: str) -> tuple[float, str]:
    assert server.stdin and server.stdout
    print(json.dumps(prompt), file=server.stdin, flush=True)
    seconds, text = json.loads(server.stdout.readline())
    return seconds, text


def compare(servers: "list[subprocess.Popen[str]]", length: int, rounds: int) -> str:
    from harness import speedup  # Its imports are not in transformers' environment.

    own, other = [], []
    for turn in range(rounds):
        # A new first token each time, or our cache would spare us the prompt.
        prompt = f"{length + turn}" + SENTENCE * (length // 10)
        (own_seconds, own_text), (other_seconds, other_text) = (ask(server, prompt) for server in servers)
        if own_text != other_text:
            raise SystemExit(f"The texts differ: {own_text!r} and {other_text!r}")
        own.append(own_seconds)
        other.append(other_seconds)
    return f"| {length} | {statistics.median(own):.2f} / {statistics.median(other):.2f} | {speedup(own, other)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--prompts", type=int, nargs="+", default=[10, 900], help="Their lengths, in tokens.")
    parser.add_argument("--tokens", type=int, default=64, help="How many to generate.")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--serve", choices=["ours", "theirs"], help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.serve:
        serve({"ours": ours, "theirs": theirs}[flags.serve](flags.model, flags.tokens))
        return
    if not PEER.exists():
        raise SystemExit("transformers needs an environment of its own: run scripts/setup_peers.sh")
    with ExitStack() as stack:
        servers = []
        for python, side in ((sys.executable, "ours"), (str(PEER), "theirs")):
            command = [python, __file__, *sys.argv[1:], "--serve", side]
            server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            servers.append(stack.enter_context(server))
            ask(server, "Warm up")
        print(f"| Prompt tokens | Seconds for {flags.tokens} more: ours / transformers | Speed-up |\n|---|---|---|")
        for length in flags.prompts:
            print(compare(servers, length, flags.rounds), flush=True)


if __name__ == "__main__":
    main()
