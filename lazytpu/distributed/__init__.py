"""The `lazytpu` back end of `torch.distributed`, with one process for each chip."""
