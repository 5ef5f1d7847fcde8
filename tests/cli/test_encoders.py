"""`fewbits compare` on a text encoder."""

# ruff: noqa: F811

import pytest
import torch
import transformers
from written_cases import with_tokenizer

import fewbits as fb
from tests.cli.test_cli import fewbits, report  # noqa: F401


@torch.no_grad()
def test_an_encoder_is_judged_by_the_distance_of_its_outputs(report, fewbits, reference, tmp_path):
    folder, text = with_tokenizer(tmp_path / "model", 48), tmp_path / "text.txt"
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    (model := transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=257, **sizes)).eval()).save_pretrained(
        folder
    )
    text.write_text("The ferry crossed the river twice a day, and nobody was ever in a hurry.")
    options = ("--text", text, "--device", "cpu")
    found = report("compare", folder, "--recipe", "int8_weights", *options)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text.read_text(), return_tensors="pt").input_ids
    before, after = model.bert(tokens)[0].double(), fb.convert(model, "int8_weights").bert(tokens)[0].double()
    assert found["relative_error"] == pytest.approx(((after - before).norm() / before.norm()).item(), rel=1e-3)
    assert found["tokens"] == tokens.numel() and 0.999 < found["embedding_cosine"] < 1
    model.save_pretrained(tmp_path / "saved")
    assert f"{found['relative_error']:.2%}" in fewbits("compare", folder, "--against", tmp_path / "saved", *options)[1]
