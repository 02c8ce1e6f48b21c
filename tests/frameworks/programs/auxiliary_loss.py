"""Prints the auxiliary loss of a mixture of experts where it was made, and then on each of two ranks."""

import torch
from transformers import MixtralConfig, MixtralForCausalLM

import labkit

sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
model = MixtralForCausalLM(MixtralConfig(vocab_size=16, num_hidden_layers=1, output_router_logits=True, **sizes))


def auxiliary_loss():
    return model(torch.arange(8)[None]).aux_loss.item()


print([auxiliary_loss(), *labkit.run(auxiliary_loss).values])
