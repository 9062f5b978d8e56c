"""In what the configs of two peers' models may differ, and in what they may not. `corners.py` calls this."""

import peft
import torch
from transformers import LlamaConfig, LlamaForSequenceClassification

from p2pavg.optim.site.configs import describe_configs
from tests.integrations.folders import SIZES


def make(lora=(), **settings):
    base = LlamaForSequenceClassification(LlamaConfig(vocab_size=8, **SIZES, **settings))
    return peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", **dict(lora)))


def check(folder):
    usual = describe_configs(model := make())

    def differences(other):
        found = describe_configs(other)
        return {key for key in usual.keys() | found.keys() if usual.get(key, ...) != found.get(key, ...)}

    model.save_pretrained(folder / "adapter")
    model.unload().save_pretrained(folder / "classifier")
    settings = {"dtype": "bfloat16", "attn_implementation": "eager", "use_cache": False, "pad_token_id": 0}
    base = LlamaForSequenceClassification.from_pretrained(folder / "classifier", **settings)
    base(torch.ones(1, 2, dtype=torch.long), labels=torch.tensor([1]))  # which sets its problem_type
    assert not differences(torch.nn.Sequential(peft.PeftModel.from_pretrained(base, folder / "adapter")))
    assert not differences(make({"lora_alpha": 8.0, "lora_dropout": 0.1}, tower="/home/me/clip", login="hf_secret"))

    assert differences(make({"lora_alpha": 64})) == {"peft.lora_alpha"}
    assert differences(make({"alpha_pattern": {"q_proj": 2}})) == {"peft.alpha_pattern"}
    assert differences(make(hidden_act="relu")) == {"model.hidden_act"}
    orders = [describe_configs(make(id2label=dict(enumerate(each)))) for each in (["no", "yes"], ["yes", "no"])]
    assert orders[0] != orders[1]
    assert describe_configs(torch.nn.Linear(1, 1)) == {}
