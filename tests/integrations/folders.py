"""The folder that `p2pavg pull` writes for each kind of model, against what `from_pretrained` loads from it."""

import peft
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from p2pavg import ModelSnapshot, P2PAvgError
from p2pavg.cli.model_files import Destination
from p2pavg.integrations.pretrained import describe_folder
from p2pavg.optim.reading import Reading
from p2pavg.optim.site.model import Model
from p2pavg.run.lineage import Lineage

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = torch.arange(6).unsqueeze(0)


def pull(module, folder, moved=()):
    """After some training, which has also changed the frozen tensors `moved`."""
    model = Model(module, list(module.parameters()))
    for each in (*model.trainable, *model.plain(moved).values()):
        torch.nn.init.normal_(each, std=0.1)
    tensors = {name: each.detach().float() for name, each in zip(model.names, model.trainable, strict=True)}
    snapshot = ModelSnapshot(tensors | model.plain(moved), 1, 1)
    reading = Reading(snapshot, Lineage(b"", b""), describe_folder(module, model, moved))
    Destination(f"{folder}/", "run").write(reading)
    return folder


def check(folder):
    LlamaForCausalLM(LlamaConfig(vocab_size=8, tie_word_embeddings=True, **SIZES)).save_pretrained(folder / "base")

    def base():
        return LlamaForCausalLM.from_pretrained(folder / "base")

    def lora(**options):
        return peft.LoraConfig(task_type="CAUSAL_LM", r=2, **options)

    (added := base()).add_adapter(lora())
    tied = lora(modules_to_save=["embed_tokens", "lm_head"], ensure_weight_tying=True)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    adapters = [peft.get_peft_model(base(), each) for each in (lora(use_dora=True), tied, prompt)]
    for number, module in enumerate([base(), base().bfloat16(), added, *adapters]):
        path = pull(module, folder / f"pulled {number}")
        is_peft = module in adapters
        loaded = peft.PeftModel.from_pretrained(base(), path) if is_peft else LlamaForCausalLM.from_pretrained(path)
        if module.dtype is torch.bfloat16:  # a cast also rounds the rotary frequencies, which are never saved
            torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)
        else:
            assert torch.equal(loaded.eval()(TOKENS).logits, module.eval()(TOKENS).logits), number

    (frozen := base()).model.norm.requires_grad_(False)
    (resized := base()).resize_token_embeddings(12, mean_resizing=False)
    (odd := base()).config.note = object()
    for module, words in [
        (frozen, "model.norm.weight"),
        (peft.get_peft_model(resized, lora()), "resized"),
        (odd, "describe"),
    ]:
        with pytest.raises(P2PAvgError, match=words):
            pull(module, folder / "refused")
    with pytest.raises(P2PAvgError, match=r"changes \S+q_proj\.base_layer\.weight"):
        pull(adapters[0], folder / "refused", ["base_model.model.model.layers.0.self_attn.q_proj.base_layer.weight"])
    assert not (folder / "refused").exists()
    wrapped = peft.get_peft_model(base(), lora())
    for number, (module, prefix) in enumerate([(frozen, ""), (added, ""), (wrapped, "base_model.model.")]):
        path = pull(module, folder / f"moved {number}", [f"{prefix}model.norm.weight"])
        loaded = [LlamaForCausalLM.from_pretrained(path)]
        loaded += [] if module is frozen else [peft.PeftModel.from_pretrained(base(), path)]
        assert all(torch.equal(each.eval()(TOKENS).logits, module.eval()(TOKENS).logits) for each in loaded), number
