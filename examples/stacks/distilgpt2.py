"""Fine-tunes pretrained distilgpt2 on Python's language reference: python -m examples.stacks.distilgpt2

It downloads the model, which is 350 MB.
"""

from pydoc_data.topics import topics

import transformers

import recut
from examples.stacks.common import History, Prepare, compare
from examples.stacks.trainer import run_trainer

NAME = "distilbert/distilgpt2"
LENGTH = 32


def train(prepare: Prepare) -> History:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, use_cache=False)
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(topics["class"], return_tensors="pt").input_ids[0]
    return run_trainer(prepare(model), list(tokens.split(LENGTH)[:-1]))


if __name__ == "__main__":
    compare(train, lambda model: recut.apply(model, policy="per_block"))
