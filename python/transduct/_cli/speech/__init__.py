"""The commands that use a speech model: transcribe, align, segment, check and finetune."""
