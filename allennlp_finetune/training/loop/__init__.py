"""The pieces of the `finetune` trainer's loop."""
