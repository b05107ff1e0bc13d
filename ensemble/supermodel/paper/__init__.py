"""What only the Supermodel paper asks for: its recipes, GraSP pruning and skill selection."""
