"""Time a training step of SmolLM2-135M beside transformers', eager and compiled. They take turns.

transformers needs an environment of its own, which `scripts/setup_peers.sh transformers` makes.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from harness import Shape, our_command, speedup, started, take_turns, write_inputs

from gpt_static.files import write_json
from gpt_static.interchange.origin import open_model

PRESET, SEQ_LEN, BATCH = "SmolLM2-135M", 256, 2
PEER_PYTHON = str(Path(__file__).parents[2] / ".venv-transformers/bin/python")
PEER = """
import itertools, json, sys, torch, transformers
sizes, seq_len, batch, mode = json.load(open(sys.argv[1])), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**sizes, use_cache=False))
assert model.training and sizes.get("experts_implementation") in (None, model.config._experts_implementation)
assert model.config._attn_implementation == "sdpa" and model.num_parameters() == int(sys.argv[5])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.1, fused=True)
forward = torch.compile(model) if mode == "compiled" else model
for step in itertools.count(1):
    ids = torch.randint(sizes["vocab_size"], (batch, seq_len))
    loss = forward(ids, labels=ids).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print("global step", step, loss.item(), flush=True)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", default=PEER_PYTHON)
    parser.add_argument("--rounds", type=int, default=3)
    flags, config = parser.parse_args(), open_model(PRESET).config
    model = config.build()
    shape = Shape(config.num_hidden_layers, config.hidden_size, config.num_attention_heads, SEQ_LEN, BATCH, 49152)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_inputs(shape, folder)
        write_json(folder / "sizes.json", config.hugging_face_config())
        peer = [flags.peer_python, "-c", PEER, str(folder / "sizes.json"), str(SEQ_LEN), str(BATCH)]
        commands = {"ours": our_command(shape, folder, folder / "run", model_name_or_path=PRESET)}
        commands |= {mode: [*peer, mode, str(model.size)] for mode in ("eager", "compiled")}
        with started(commands) as trainers:
            times = take_turns(trainers, flags.rounds, 2.0)
            peaks = {name: trainers[name].peak_bytes() / 1e6 for name in commands}
    for name in commands:
        print(f"{name}: {1000 * statistics.median(times[name]):.0f} ms, peak {peaks[name]:.0f} MB")
    for name in ("eager", "compiled"):
        print(f"Against {name}: {speedup(times['ours'], times[name])}")


if __name__ == "__main__":
    main()
