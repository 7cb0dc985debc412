"""The asyncio interface."""
