"""Read labelled images, check them, and split them."""
