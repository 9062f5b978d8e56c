"""Fine-tune a language model with a LoRA adapter from peft. Only the adapter travels. Run one copy on each site:

P2PAVG_INITIAL_PEERS=SEED python lora.py --data text.txt --output-dir out --max-steps 1000 --learning-rate 5e-4
"""

from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments

from p2pavg import DHT
from p2pavg.integrations.transformers import DiLoCoCallback

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--run-id", default="lora", help="the same on all sites, and new for each experiment")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--data", type=Path, required=True, help="a text file")
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--inner-steps", type=int, default=50)
training, own = parser.parse_args_into_dataclasses()

model = get_peft_model(AutoModelForCausalLM.from_pretrained(own.model), LoraConfig(task_type="CAUSAL_LM"))
tokens = AutoTokenizer.from_pretrained(own.model)(own.data.read_text("utf-8-sig"), verbose=False).input_ids
if len(tokens) < own.context:
    parser.error(f"{own.data} has {len(tokens)} tokens, and one sample needs {own.context}")
data = [{"input_ids": each, "labels": each} for each in torch.tensor(tokens).unfold(0, own.context, own.context)]

diloco = DiLoCoCallback(dht=DHT, run_id=own.run_id, num_inner_steps=own.inner_steps, verbose=True)
trainer = Trainer(model, training, train_dataset=data, callbacks=[diloco])
trainer.train(training.resume_from_checkpoint)
trainer.save_model()
