"""What stands behind the methods of a device tensor: its storage, its class and its copies."""
