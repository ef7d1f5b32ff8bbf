"""The architectures. Each is one module, behind the interface in `policy`."""
