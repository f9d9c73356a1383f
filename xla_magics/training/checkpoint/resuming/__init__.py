"""Makes a resumed run the one that the user meant, or finds out why it cannot be."""
