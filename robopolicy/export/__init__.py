"""From a torch policy to a bundle."""
