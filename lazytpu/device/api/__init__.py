"""What device-agnostic code calls: `torch.lazytpu` and `torch.accelerator`."""
