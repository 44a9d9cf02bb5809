"""What the MinkowskiEngine and TorchSparse APIs share: sites in unbounded coordinates, and layers on them."""
