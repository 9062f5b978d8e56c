"""Fine-tune a language model with Transformers' Trainer. Run one copy on each site, alone or under torchrun:

    P2PAVG_INITIAL_PEERS=SEED python causal_lm.py --data text.txt --output-dir out --max-steps 1000

It takes all of the Trainer's options, such as --bf16 and --resume-from-checkpoint.
"""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer, TrainingArguments

from p2pavg import DHT
from p2pavg.integrations.transformers import DiLoCoCallback

parser = HfArgumentParser(TrainingArguments)
parser.add_argument("--run-id", default="causal-lm", help="the same on all sites, and new for each experiment")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--data", type=Path, required=True, help="a text file")
parser.add_argument("--context", type=int, default=128)
parser.add_argument("--inner-steps", type=int, default=50)
parser.add_argument("--host-maddrs", help="where to listen, if other peers are to use this one as their seed")
training, own = parser.parse_args_into_dataclasses()

model = AutoModelForCausalLM.from_pretrained(own.model)
tokens = AutoTokenizer.from_pretrained(own.model)(own.data.read_text("utf-8-sig"), verbose=False).input_ids
if len(tokens) < own.context:
    parser.error(f"{own.data} has {len(tokens)} tokens, and one sample needs {own.context}")
data = [{"input_ids": each, "labels": each} for each in torch.tensor(tokens).unfold(0, own.context, own.context)]

diloco = DiLoCoCallback(
    dht=lambda: DHT(host_maddrs=own.host_maddrs), run_id=own.run_id, num_inner_steps=own.inner_steps, verbose=True
)
trainer = Trainer(model, training, train_dataset=data, callbacks=[diloco])
trainer.train(training.resume_from_checkpoint)
trainer.save_model()
