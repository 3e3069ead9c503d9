"""The intermediate representation: tensors, nodes, their operations, and the passes that rewrite them."""
