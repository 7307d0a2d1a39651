import json
from pydoc_data.topics import topics

import numpy as np
import pytest

from gpt_static.cli import evaluate
from gpt_static.errors import InputError
from gpt_static.inference.model import load
from tests.support.peers import run_peer

PROMPT, WINDOW, STRIDE = "Once upon a time", 192, 128


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_model(tmp_path, capsys, name):
    try:
        model = load(name, device="cpu")
    except InputError as error:
        if "hub" not in str(error):
            raise
        pytest.skip(f"needs the weights of {name}: {error}")
    text = tmp_path / "text.txt"
    text.write_text(topics["exceptions"][:1800], encoding="utf-8")
    run_peer("transformers", "run_transformers.py", name, text, tmp_path / "peer.npz", PROMPT, WINDOW, STRIDE)
    peer = np.load(tmp_path / "peer.npz")

    evaluate.run({"name_or_path": name, "text": text, "max_seq_len": WINDOW, "stride": STRIDE, "json": True})
    score = json.loads(capsys.readouterr().out)
    difference = np.abs(model.logits(peer["input_ids"]) - peer["logits"]).max()
    print(f"Logits differ by {difference:.1e}. Perplexity: {score['perplexity']} and {np.exp(peer['losses'].mean())}.")
    assert difference < 2e-3
    assert score["tokens"] == len(peer["losses"]) > WINDOW + STRIDE
    assert score["perplexity"] == pytest.approx(np.exp(peer["losses"].mean()), rel=1e-3)
    assert model.generate(PROMPT, max_new_tokens=40) == peer["greedy"].item()
