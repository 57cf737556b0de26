"""The PyTorch engine: any module, images and GPUs. Only `engines/choice.py` imports it."""
