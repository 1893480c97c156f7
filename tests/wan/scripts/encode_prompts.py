"""python encode_prompts.py MODEL PROMPTS.json OUT.npy: encodes prompts as diffusers' Wan pipeline does."""

import json
import sys
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers

model, prompts, out = sys.argv[1:]
tokenizer, encoder = (
    transformers.AutoTokenizer.from_pretrained(model),
    transformers.T5EncoderModel.from_pretrained(model),
)
pipeline = diffusers.WanPipeline(tokenizer=tokenizer, text_encoder=encoder.float(), vae=None, scheduler=None)
with torch.no_grad():
    tokens, _ = pipeline.encode_prompt(json.loads(Path(prompts).read_text()), None, False, max_sequence_length=512)
np.save(out, tokens.numpy())
