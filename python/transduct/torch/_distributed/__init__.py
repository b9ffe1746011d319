"""The "transduct" backend of torch.distributed. Start with `process_group.py`."""
