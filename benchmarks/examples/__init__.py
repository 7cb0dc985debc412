"""The examples beside their rivals. Only NumPy is imported at the top, for the peers' sake."""
