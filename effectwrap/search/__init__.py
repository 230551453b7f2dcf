"""Go-Explore's search, over the states that the agent controls."""

from effectwrap.search.archive import StateArchive
from effectwrap.search.driver import search_states

__all__ = ["StateArchive", "search_states"]
