"""Player 1 off, random and ascending: generalization against forgetting."""
