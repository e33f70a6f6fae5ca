"""OLMo-core's own converter as a command, for those who have its package and not its repository.

aptbench watch SAVE_FOLDER --convert 'python convert_olmo_core.py {checkpoint} {output}'
"""

import sys

from olmo_core.nn.hf.convert_checkpoint import convert_checkpoint_to_hf, load_config

checkpoint, output = sys.argv[1:]
config = load_config(checkpoint)
convert_checkpoint_to_hf(
    checkpoint,
    output,
    config["model"],
    config["dataset"]["tokenizer"],
    max_sequence_length=config["train_module"]["max_sequence_length"],
)
