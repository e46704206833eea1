"""How a large payload crosses an edge."""
