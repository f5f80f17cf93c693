"""What makes PyTorch see a device named `lazytpu`."""
