"""What evolves: genes, the space they are drawn from, and their variation. No torch and no I/O."""
