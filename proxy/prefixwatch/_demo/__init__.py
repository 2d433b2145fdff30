"""A scripted agent and a simulated provider. Neither uses any of the analysis that they demonstrate."""
