"""Checkpoints in torch.distributed.checkpoint's format, on a volume or in S3."""
