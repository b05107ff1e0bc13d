"""What only the Supermodel paper asks for: its recipes, GraSP pruning, skill selection and backbones."""
