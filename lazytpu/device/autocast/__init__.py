"""Mixed precision on the device, for PyTorch's ops and for extensions'."""
