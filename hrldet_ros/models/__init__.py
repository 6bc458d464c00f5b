"""The networks, as torch modules. Training and every runtime use these same modules."""
